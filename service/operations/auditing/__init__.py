"""Reads etcd or a snapshot of it, and judges what is there, for `audit`."""
