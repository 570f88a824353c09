"""HyperShift's names, sidecars and status. Stored data depends on the names, to the byte."""
