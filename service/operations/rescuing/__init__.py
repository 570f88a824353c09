"""What `rescue` and `audit --decrypt` find in a snapshot, and the keys that they read it with."""
