"""The only code that speaks HTTP to an apiserver, or to the etcd behind one."""
