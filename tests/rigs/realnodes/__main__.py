"""`python -m tests.rigs.realnodes COMMAND...`: run a command beside a cluster of real nodes."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeVar

import anyio
import click
from anyio.abc import TaskStatus

from service.sandbox.errors import SandboxError
from service.sandbox.waiting import cancelled_by_signal, task_group
from tests.rigs.realnodes import images, supplies
from tests.rigs.realnodes.cluster import MAIN, Cluster
from tests.rigs.realnodes.commands import run
from tests.rigs.realnodes.namespaces import KernelRefuses, check_machine
from tests.rigs.realnodes.site import CURRENT, VARIABLE, Site

NODES = ("node-1", "node-2")
REFUSED, INTERRUPTED = 77, 130
_STARTED = time.monotonic()

T = TypeVar("T")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--release", "releases", multiple=True, metavar="COMMIT", help="Build its image too.")
@click.argument("command", nargs=-1)
def main(releases: Sequence[str], command: Sequence[str]) -> None:
    """Start two real nodes, install this checkout's chart and image, and run COMMAND in their network.

    Without COMMAND, only check the machine. The exit code is 77 if its kernel refuses user namespaces.
    """
    os.umask(0o022)  # the nodes' user has to read what is written for it
    code = 1
    try:
        check_machine()
        code = _in_a_temporary_folder(releases, command) if command else 0
    except* KernelRefuses as refusals:
        click.echo(refusals.exceptions[0], err=True)
        code = REFUSED
    except* SandboxError as errors:
        click.echo(_messages(errors), err=True)
    sys.exit(code)


def _in_a_temporary_folder(releases: Sequence[str], command: Sequence[str]) -> int:
    directory, code = Path(tempfile.mkdtemp(prefix="planekeeper-nodes-")).resolve(), 1
    try:
        code = anyio.run(_until_signal, directory, releases, command)
        return code
    finally:
        if code not in (0, INTERRUPTED) and (directory / "logs").exists():
            kept = tempfile.mkdtemp(prefix="planekeeper-nodes-logs-")
            shutil.copytree(directory / "logs", kept, symlinks=True, dirs_exist_ok=True)
            click.echo(f"Logs are kept in {kept}", err=True)
        shutil.rmtree(directory)


async def _until_signal(directory: Path, releases: Sequence[str], command: Sequence[str]) -> int:
    async with cancelled_by_signal():
        await _gather(directory, releases)
        return await _serve(directory, releases, command)
    return INTERRUPTED


async def _gather(directory: Path, releases: Sequence[str]) -> None:
    if not await anyio.Path("charts/planekeeper").is_dir():
        raise SandboxError("Run this in the top folder of a checkout.")
    sources = directory / "sources"
    ignored = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    shutil.copytree(".", sources / CURRENT, symlinks=True, ignore=ignored)
    for commit in releases:
        try:
            await run("git", "archive", f"--prefix={commit}/", f"--output={sources}/{commit}.tar", commit)
        except SandboxError as error:
            raise SandboxError(f"{error}\nA shallow clone needs `git fetch --unshallow`.") from None
        await run("tar", "--extract", f"--file={sources}/{commit}.tar", f"--directory={sources}")
    await run("chmod", "-R", "a+rX", sources)
    await supplies.lay_out_root(directory / "root")
    supplies.link_tree(await supplies.base_tree(), directory / "base")
    for name in (CURRENT, *releases):
        supplies.link_tree(await supplies.wheels(sources / name), directory / "wheels")
    _say("Fetched")


async def _serve(directory: Path, releases: Sequence[str], command: Sequence[str]) -> int:
    async with Site.start(directory) as site, task_group() as held:
        async with anyio.create_task_group() as steps:
            steps.start_soon(_build, site, (CURRENT, *releases))
            cluster: Cluster = await held.start(_hold, Cluster.start(site, MAIN))
        _say("Built the images")
        loaded = (images.APISERVER, images.KMS_PLUGIN, f"{images.PLANEKEEPER}:{CURRENT}")
        async with anyio.create_task_group() as steps:
            for name in NODES:
                steps.start_soon(held.start, _hold, cluster.node(name, loaded))
        _say("The nodes are Ready")
        await cluster.install(CURRENT, cluster.escrow_value())
        _say("Installed the chart")
        return await _run_beside(cluster, command)


async def _run_beside(cluster: Cluster, command: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="planekeeper-tmp-", ignore_cleanup_errors=True) as scratch:
        env = os.environ | {
            VARIABLE: str(cluster.site.directory),
            "KUBECONFIG": str(cluster.kubeconfig),
            "PATH": f"{cluster.site.program('kubectl').parent}:{os.environ.get('PATH', '')}",
            "TMPDIR": scratch,
        }
        try:
            done = await anyio.run_process(command, stdin=0, stdout=None, stderr=None, env=env, check=False)
        except OSError as error:
            raise SandboxError(f"Cannot run {command[0]}: {error.strerror}.") from None
        return done.returncode


async def _build(site: Site, versions: Sequence[str]) -> None:
    async with images.Builder.start(site) as builder, anyio.create_task_group() as builds:
        for version in versions:
            builds.start_soon(builder.build_project, version)
        for image in (images.PAUSE, *images.CONTROL_PLANE, images.KMS_PLUGIN):
            builds.start_soon(builder.build, image)


async def _hold(context: AbstractAsyncContextManager[T], *, task_status: TaskStatus[T]) -> None:
    async with context as value:
        task_status.started(value)
        await anyio.sleep_forever()


def _messages(error: BaseException) -> str:
    return (
        "\n".join(map(_messages, error.exceptions)) if isinstance(error, BaseExceptionGroup) else str(error)
    )


def _say(step: str) -> None:
    click.echo(f"{time.monotonic() - _STARTED:4.0f} s  {step}", err=True)


if __name__ == "__main__":
    main()
