"""Other projects' CRDs, samples and vectors, from the optional folder that PLANEKEEPER_UPSTREAM names.

Without that folder, the tests that need it show as skipped.

    @pytest.mark.parametrize("crds", upstream.CRD_CASES, ids=str)
    async def test_something(sandbox, crds):
        await crds.install(sandbox, KUBEVIRTS)
"""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest
import yaml

from service.kube.errors import NotFound
from service.kube.resources import HOSTED_CONTROL_PLANES, KUBEVIRTS, SECRET_PROVIDER_CLASSES
from service.kube.transport import Request
from service.sandbox import OWN_CRDS

DIRECTORY = Path(folder) if (folder := os.environ.get("PLANEKEEPER_UPSTREAM")) else None

needed = pytest.mark.skipif(not DIRECTORY, reason="PLANEKEEPER_UPSTREAM names no folder of upstream data")

_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"


def vectors(name):
    """The content of `vectors/<name>.json`, or None without the data."""
    return json.loads((DIRECTORY / "vectors" / f"{name}.json").read_text()) if DIRECTORY else None


def cases(name, *lists):
    """Parameters from these lists in `vectors/<name>.json`. Without the data, one that is skipped."""
    found = vectors(name)
    return [case for each in lists for case in found[each]] if found else [pytest.param({}, marks=needed)]


def sample(name):
    """The object in `samples/<name>.yaml`, or None without the data."""
    return _load(DIRECTORY / "samples" / f"{name}.yaml") if DIRECTORY else None


@dataclass(frozen=True)
class CrdSet:
    name: str
    folders: tuple[Path, ...]  # the first that has a CRD wins

    def __str__(self):
        return self.name

    @property
    def real(self):
        return self.name != "own"

    async def install(self, sandbox, *resources):
        """Swaps in this set's CRDs for `resources` (default: all), and waits until they are in force."""
        for resource in resources or (HOSTED_CONTROL_PLANES, SECRET_PROVIDER_CLASSES, KUBEVIRTS):
            files = (folder / f"{resource.plural}.yaml" for folder in self.folders)
            marker, text = _marked(next(file for file in files if file.exists()))
            if await _serves(sandbox, resource, marker):
                continue
            await sandbox.install_crds([text])
            with anyio.fail_after(60):
                while not await _serves(sandbox, resource, marker):
                    await anyio.sleep(0.05)


OWN = CrdSet("own", (OWN_CRDS[0].parent,))
CRD_SETS = [OWN]
CRD_SETS_2024 = [OWN]  # for HostedControlPlanes written against the API of November 2024
if DIRECTORY:
    CRD_SETS.append(CrdSet("real", (DIRECTORY / "crds",)))
    CRD_SETS_2024.append(CrdSet("real-2024", (DIRECTORY / "crds-2024", DIRECTORY / "crds")))
CRD_CASES = CRD_SETS if DIRECTORY else [OWN, pytest.param("real", marks=needed)]


def _load(file):
    return yaml.load(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@functools.cache
def _marked(file):
    """An updated CRD stays Established while its old schema still prunes. A column shows which is live."""
    crd, marker = _load(file), f"from {file}"
    for version in crd["spec"]["versions"]:
        column = {"name": "Origin", "description": marker, "type": "string", "jsonPath": ".x", "priority": 1}
        version.setdefault("additionalPrinterColumns", []).append(column)
    return marker, json.dumps(crd, ensure_ascii=False)


async def _serves(sandbox, resource, marker):
    try:
        table = await sandbox.client.send(Request("GET", resource.path("default"), accept=_TABLE))
    except NotFound:
        return False
    return any(column["description"] == marker for column in json.loads(table)["columnDefinitions"])
