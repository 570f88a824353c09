"""Carries out the rotation protocol for any owner: an EncryptionPolicy or a HostedControlPlane.

`survey` reads, `rotation.machine` decides, `engine` writes, and `report` tells. `gate` gathers the evidence
for the gate's verdict, and `sweep` rewrites the guest's objects in the background.
"""
