"""EncryptionPolicySets. This controller writes policies and the sets' status, and nothing else."""

from service.reconcilers.encryptionpolicyset.reconciler import NAME, register

__all__ = ["NAME", "register"]
