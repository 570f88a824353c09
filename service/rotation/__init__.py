"""The rotation protocol, with no I/O: keys, the keyring, configs, the gate's verdict and the next step."""
