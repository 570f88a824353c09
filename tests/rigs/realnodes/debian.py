"""Unpack Debian packages, with all that they depend on, into a folder. Nothing is installed."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.rigs.realnodes.commands import run

_ACCOUNTS = {
    "passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost\n",
    "machine-id": "",
    "resolv.conf": "",
}


async def unpack(packages: Sequence[str], root: Path) -> None:
    """Make `root` a file tree that can be `/`. The packages come from this machine's apt sources."""
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        for archive in await _download(packages, Path(scratch)):
            # dpkg-deb's own --extract would replace the links above with folders.
            script = 'dpkg-deb --fsys-tarfile "$1" | tar --extract --keep-directory-symlink --directory "$2"'
            await run("bash", "-o", "pipefail", "-c", script, "bash", archive, root)
    # Nothing here may raise a privilege, and an unprivileged user has to read all of it.
    await run("chmod", "-R", "a+rX,ug-s", root)
    for name in ("doc", "info", "locale", "man"):
        shutil.rmtree(root / "usr" / "share" / name, ignore_errors=True)
    for name, content in _ACCOUNTS.items():
        (root / "etc" / name).write_text(content)


async def _download(packages: Sequence[str], scratch: Path) -> list[Path]:
    for name in ("lists", "archives"):
        (scratch / name / "partial").mkdir(parents=True)
    # With an empty record of what is installed, apt fetches every dependency.
    (scratch / "status").touch()
    options = {
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::status": scratch / "status",
        "Dir::State::extended_states": scratch / "extended_states",
        "Dir::Cache": scratch,
        "Dir::Cache::archives": scratch / "archives",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    await run(*apt, "update")
    await run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    return sorted((scratch / "archives").glob("*.deb"))
