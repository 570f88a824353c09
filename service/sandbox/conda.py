"""Install one conda-forge package: `python -m service.sandbox.conda SPEC PREFIX`."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(spec: str, prefix: Path) -> None:
    cache = prefix.parent
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=True)


if __name__ == "__main__":
    print(f"Installing {sys.argv[1]} from conda-forge (first run only)", flush=True)
    status = 0
    try:
        asyncio.run(install(sys.argv[1], Path(sys.argv[2])))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        status = 1
    # Skips interpreter shutdown, which races with rattler's native threads.
    os._exit(status)
