"""Keys, the keyring that holds them, and the configs and exports that are made of it. No I/O."""
