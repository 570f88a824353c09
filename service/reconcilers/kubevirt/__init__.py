"""Keeps KubeVirt's infra replicas in step with the node topology."""

from service.reconcilers.kubevirt.reconciler import KubeVirtReconciler
from service.runtime.manager import Manager


def register(manager: Manager) -> None:
    KubeVirtReconciler(manager)
