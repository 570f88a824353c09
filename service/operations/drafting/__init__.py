"""Drafts a policy for a control plane, or its next key, for `init`. Only `discovery` does I/O."""
