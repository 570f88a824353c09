"""`planekeeper rescue`: objects from an etcd backup, with no cluster."""

import json
import signal
import sys
from pathlib import Path

import click
import yaml

from service.cli.common import files
from service.cli.common.exits import Exit, finish
from service.cli.common.keys import KeyFlags, key_flags
from service.cli.common.terminal import Terminal, warn
from service.decryption.objects import manifest
from service.keys.config import Dumper
from service.operations import snapshots
from service.operations.errors import BadInput
from service.operations.rescuing.objects import Reference, rescue
from service.operations.wording import counted


def _reference(text: str) -> Reference:
    resource, *names = text.split("/")
    if not (resource and len(names) in (1, 2) and names[-1]):
        raise ValueError(f"{text!r} is not RESOURCE/NAMESPACE/NAME, or RESOURCE/NAME if it has no namespace")
    return Reference(resource.lower(), "/".join(filter(None, names)))


@click.command("rescue")
@click.argument("wanted", nargs=-1, required=True, type=_reference, metavar="RESOURCE/NAMESPACE/NAME...")
@click.option(
    "--snapshot", required=True, type=click.Path(), metavar="FILE", help="Plain, gzip or zip. Or - for stdin."
)
@click.option("--prefix", metavar="PATH", help="Which guest, if the snapshot holds several.")
@key_flags
@click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="[default: yaml]")
@click.option("-f", "--filename", type=click.Path(), metavar="FILE", help="Write it here, with mode 0600.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
def command(
    wanted: tuple[Reference, ...],
    snapshot: str,
    prefix: str | None,
    keys: KeyFlags,
    output: str | None,
    filename: str | None,
    force: bool,
) -> None:
    """Print objects from an etcd backup, such as secrets/default/db or widgets.example.com/NAME.

    Secrets, ConfigMaps and custom resources come out ready for `kubectl apply`. Any other kind comes out as
    the bytes that the apiserver stored, so ask for it alone. It exits with 1 if an object is missing or
    cannot be decrypted, and still prints the others.
    """
    path = Path(filename) if filename and filename != "-" else None
    if path and path.resolve() == Path(snapshot).resolve():
        raise click.UsageError("--filename is the snapshot itself; choose another name.")

    async def main() -> Exit:
        # The event loop's handler would keep Ctrl-C waiting until the end of the file.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        given = keys.read(snapshot)
        with snapshots.opened(snapshot) as file:
            rescued = rescue(file, prefix, wanted, given)
        for gap in given.gaps if rescued.locked else ():
            warn(gap)
        for failure in rescued.failures:
            Terminal(stderr=True).say(f"Error: {failure}")
        if rescued.objects:
            shown = not path and sys.stdout.isatty()
            content = _render(rescued.objects, output, alone=len(wanted) == 1, shown=shown)
            if path:
                files.write_private(path, content, replace=force)
                Terminal().say(f"Wrote {counted(len(rescued.objects), 'object')} to {path}.")
            else:
                Terminal().write(content)
        return Exit.UNKNOWN if rescued.unanswered else Exit.NO if rescued.failures else Exit.OK

    finish(main)


def _render(objects: dict[Reference, bytes], form: str | None, *, alone: bool, shown: bool) -> bytes:
    """Both forms escape control characters. Raw bytes cannot, so they never go to a terminal."""
    manifests = []
    for reference, plain in objects.items():
        if found := manifest(plain):
            manifests.append(found)
        elif alone and not (form or shown):
            warn(f"{reference} is given as the apiserver stored it, which `kubectl apply` does not take")
            return plain
        else:
            raise BadInput(
                f"{reference} comes only as raw bytes; ask for it alone, with no -o, into a pipe or a file"
            )
    try:
        if form != "json":
            return yaml.dump_all(manifests, Dumper=Dumper, sort_keys=False, width=1 << 20).encode()
        whole = manifests[0] if alone else {"apiVersion": "v1", "kind": "List", "items": manifests}
        return json.dumps(whole, indent=2).encode() + b"\n"
    except RecursionError:
        raise BadInput(f"an object is nested too deeply to print as {form or 'yaml; try -o json'}") from None
