"""Everything that has to be fetched. The namespaces have no way out, so this comes first."""

import fcntl
import hashlib
import os
import re
import shutil
import sys
import tomllib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import platformdirs

from service.sandbox import binaries
from service.sandbox.errors import SandboxError
from tests.rigs.realnodes import debian
from tests.rigs.realnodes.commands import run

PROGRAMS = ("etcd", "helm", "kube-apiserver", "kube-controller-manager", "kubectl")
BESIDE_THE_APISERVER = ("kube-proxy", "kube-scheduler", "kubeadm", "kubelet")
_SHELL = ("base-files", "coreutils", "dash")
NODE_PACKAGES = (
    *_SHELL,
    "buildah",
    "catatonit",
    "containerd",
    "containernetworking-plugins",
    "dnsmasq-base",
    "hostname",
    "iproute2",
    "mount",
    "nftables",
    "runc",
    "util-linux",
)
# What python:3.11-slim has, as far as the Dockerfile needs it. No registry is used.
BASE_PACKAGES = (*_SHELL, "libstdc++6", "python-is-python3", "python3-pip", "python3-venv")
PLUGIN_REQUIREMENTS = ("cryptography", "grpcio", "protobuf")


async def lay_out_root(root: Path) -> None:
    """Make the file tree that every node has as `/`."""
    link_tree(await _unpacked("node", NODE_PACKAGES), root)
    programs = root / "usr" / "local" / "bin"
    programs.mkdir(parents=True, exist_ok=True)
    found = await binaries.ensure(*PROGRAMS)
    found |= {name: found["kube-apiserver"].with_name(name) for name in BESIDE_THE_APISERVER}
    for name, path in found.items():
        if not path.exists():
            raise SandboxError(f"Real nodes need {name}, and {path.parent} has none. Add it there.")
        _link(path.resolve(), programs / name)
    for name in ("etc/cni", "etc/kubernetes", "etc/ssl/certs"):  # kubeadm's manifests mount the last
        (root / name).mkdir(parents=True, exist_ok=True)
    # An installation would have made this link.
    shutil.rmtree(root / "var" / "run", ignore_errors=True)
    (root / "var" / "run").symlink_to("../run")


async def base_tree() -> Path:
    return await _unpacked("python", BASE_PACKAGES)


async def wheels(source: Path) -> Path:
    """What pip needs to install the checkout in `source`, and the KMS plugin, with the base's Python."""
    project = tomllib.loads((source / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], *PLUGIN_REQUIREMENTS]
    pins = source / "requirements.txt"
    python = (await base_tree() / "usr" / "bin" / "python3").readlink().name

    async def download(folder: Path) -> None:
        version = re.sub("^python", "--python-version=", python)
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", version]
        await run(*pip, f"--constraint={pins}", f"--dest={folder}", *wanted)

    return await _cached("wheels", [python, pins.read_text(), *wanted], download)


def link_tree(source: Path, target: Path) -> None:
    """The cache may lie in a home folder that the nodes' user cannot enter."""
    shutil.copytree(source, target, symlinks=True, copy_function=_link, dirs_exist_ok=True)


def _link(source: str | Path, target: str | Path) -> None:
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copy2(source, target)


async def _unpacked(name: str, packages: Sequence[str]) -> Path:
    return await _cached(f"debian-{name}", packages, lambda root: debian.unpack(packages, root))


async def _cached(name: str, inputs: Sequence[str], make: Callable[[Path], Awaitable[None]]) -> Path:
    cache = platformdirs.user_cache_path("planekeeper", ensure_exists=True)
    folder = cache / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    with (cache / "nodes.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # blocks the loop, which runs nothing else yet
        if not folder.exists():
            print(f"Fetching {name} (first run only)", file=sys.stderr, flush=True)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            await make(partial)
            partial.rename(folder)
    return folder
