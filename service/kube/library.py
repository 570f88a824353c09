"""The parts of kubernetes-asyncio that we use, without the parts that we do not.

Importing anything from it runs package files that load every generated model and API class, which
doubles the memory of the whole process. Those files are put off until someone asks for a name in them.
"""

import importlib
import importlib.util
import logging
import sys
from types import ModuleType
from typing import Any


def _defer(name: str) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(name)
    package, loader = importlib.util.module_from_spec(spec), spec.loader

    def load_on_demand(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if importlib.util.find_spec(f"{name}.{attribute}"):
            return importlib.import_module(f"{name}.{attribute}")
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = load_on_demand
    sys.modules[name] = package
    return package


_defer("kubernetes_asyncio")
_client = _defer("kubernetes_asyncio.client")
_defer("kubernetes_asyncio.client.models")

from kubernetes_asyncio.client.api_client import ApiClient  # noqa: E402
from kubernetes_asyncio.client.configuration import Configuration  # noqa: E402

vars(_client).update(ApiClient=ApiClient, Configuration=Configuration)  # all that its config package asks for

from kubernetes_asyncio.config.incluster_config import load_incluster_config  # noqa: E402
from kubernetes_asyncio.config.kube_config import KubeConfigLoader  # noqa: E402

# It logs reply bodies and the output of credential plugins.
logging.getLogger("kubernetes_asyncio").addHandler(logging.NullHandler())
logging.getLogger("kubernetes_asyncio").propagate = False

__all__ = ["Configuration", "KubeConfigLoader", "load_incluster_config"]
