"""The only code that speaks to etcd or reads its files."""
