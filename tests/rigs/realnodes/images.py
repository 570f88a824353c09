"""Build images with buildah, unprivileged and offline, into archives that a node can load."""

import json
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from service.sandbox import kms
from service.sandbox.binaries import KUBERNETES_VERSION
from tests.rigs.realnodes.machine import Machine
from tests.rigs.realnodes.namespaces import make_folder
from tests.rigs.realnodes.site import Site

PAUSE = "localhost/pause:1"
APISERVER = f"localhost/kube-apiserver:v{KUBERNETES_VERSION}"
# By the names that kubeadm gives them.
CONTROL_PLANE = (APISERVER, *(APISERVER.replace("apiserver", n) for n in ("controller-manager", "scheduler")))
KMS_PLUGIN = f"{kms.IMAGE}:1"
PLANEKEEPER = "localhost/planekeeper"
_BASE = "localhost/python:1"

_HERE = Path(__file__).parent
_POLICY = "/etc/kubernetes/policy.json"


def archive(site: Site, image: str) -> Path:
    return site.directory / "images" / f"{re.sub('[/:]', '_', image)}.tar"


class Builder:
    """It finds the base's file tree in the site's folder as `base`, and the wheels as `wheels`."""

    def __init__(self, site: Site, machine: Machine) -> None:
        self._site, self._machine = site, machine

    @classmethod
    @asynccontextmanager
    async def start(cls, site: Site) -> AsyncIterator["Builder"]:
        async with Machine.start(site, "builder") as machine:
            # Nothing is pulled, so there is no signature to check.
            machine.write(_POLICY, json.dumps({"default": [{"type": "insecureAcceptAnything"}]}).encode())
            make_folder(site.directory / "images")
            context = make_folder(site.directory / "plugin")
            plugin = Path(kms.__file__).with_name("kms_plugin.py")
            for source in (plugin, _HERE / "kms-plugin.sh", _HERE / "Dockerfile"):
                shutil.copyfile(source, context / source.name)
            self = cls(site, machine)
            await self._build_own("python", _BASE)
            yield self

    async def build(self, image: str) -> None:
        """PAUSE, KMS_PLUGIN or one of CONTROL_PLANE."""
        name = image.rpartition("/")[2].partition(":")[0]
        if image in CONTROL_PLANE:
            await self._build_own("kubernetes", image, f"--build-arg=PROGRAM={name}")
        else:
            await self._build_own(name, image)
        await self._save(image)

    async def build_project(self, tag: str) -> None:
        """The project's own Dockerfile, unchanged, on a base that stands in for python:3.11-slim."""
        await self._bud(f"{PLANEKEEPER}:{tag}", f"--build-arg=BASE={_BASE}", self._site.source(tag))
        await self._save(f"{PLANEKEEPER}:{tag}")

    async def _build_own(self, stage: str, image: str, *arguments: str) -> None:
        directory = self._site.directory
        await self._bud(
            image, *arguments, f"--target={stage}", f"--file={directory / 'plugin' / 'Dockerfile'}", directory
        )

    async def _bud(self, image: str, *arguments: str | Path) -> None:
        wheels = f"--volume={self._site.directory / 'wheels'}:/wheels:ro"
        await self._buildah("bud", "--pull-never", "--isolation=chroot", wheels, f"--tag={image}", *arguments)

    async def _save(self, image: str) -> None:
        await self._buildah("push", image, f"docker-archive:{archive(self._site, image)}:{image}")

    async def _buildah(self, verb: str, *arguments: str | Path) -> None:
        await self._machine.host.run(
            *("env", "TMPDIR=/var/lib", "_CONTAINERS_USERNS_CONFIGURED=done"),
            *("buildah", "--root=/var/lib/buildah", "--runroot=/run/buildah", "--storage-driver=overlay"),
            *(verb, f"--signature-policy={_POLICY}", *arguments),
        )
