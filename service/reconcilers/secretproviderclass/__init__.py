"""Gives each managed identity of an ARO HCP control plane its SecretProviderClass."""

from collections.abc import Mapping

from service.reconcilers.secretproviderclass.identities import Environment
from service.reconcilers.secretproviderclass.reconciler import ClassReconciler
from service.runtime.manager import Manager


def register(manager: Manager, environ: Mapping[str, str]) -> None:
    ClassReconciler(manager, Environment.of(environ))
