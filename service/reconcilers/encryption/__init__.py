"""The I/O of a rotation, for any owner: an EncryptionPolicy or a HostedControlPlane. It decides nothing.

`shell` reads the facts, hands them to `rotation.reconcile` and has `cluster` perform the actions. `engine`
ties that to the queue, and `report` tells.
"""
