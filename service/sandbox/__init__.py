"""Real local control planes for the demo, the tests and the benchmarks. It is no promised API."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from service.sandbox.errors import SandboxError
    from service.sandbox.guest import Guest, Server
    from service.sandbox.management import OWN_CRDS, Sandbox
    from service.sandbox.manifests import MountedConfig
    from service.sandbox.node import UNPULLABLE_IMAGE
    from service.sandbox.pod import Pod

__all__ = [
    "OWN_CRDS",
    "UNPULLABLE_IMAGE",
    "Guest",
    "MountedConfig",
    "Pod",
    "Sandbox",
    "SandboxError",
    "Server",
]

_HOMES = {
    "OWN_CRDS": "management",
    "UNPULLABLE_IMAGE": "node",
    "Guest": "guest",
    "MountedConfig": "manifests",
    "Pod": "pod",
    "Sandbox": "management",
    "SandboxError": "errors",
    "Server": "guest",
}


# Lazy, so that `python -m service.sandbox.binaries` does not import the rest, or itself twice.
def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
