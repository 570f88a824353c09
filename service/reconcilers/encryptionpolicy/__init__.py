"""The EncryptionPolicy front end of the rotation engine."""

from service.reconcilers.encryptionpolicy.reconciler import register

__all__ = ["register"]
