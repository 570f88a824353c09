"""Which key each stored object is under, by etcd's bytes or by an apiserver's counts. No I/O."""
