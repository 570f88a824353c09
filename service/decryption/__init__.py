"""Decrypts stored values as an apiserver does, and reads the objects in them. No I/O."""
