"""The rotation protocol, with no I/O. Start at `reconcile`: facts go in, are judged, and a plan comes out."""
