"""Contenders that run as processes of their own, so that their CPU and memory are theirs alone."""
