"""`--kms`. A sealed copy names a KMS key but never its socket, since a tenant can write that copy."""

import re

import click


def _endpoints(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    endpoints: dict[str, str] = {}
    for text in given:
        if not (match := re.fullmatch(r"(.+?)=(?:unix://)?(/.+)", text)):
            raise click.BadParameter(f"{text!r} does not look like vault-1=unix:///run/kms/vault.sock")
        name, endpoint = match[1], f"unix://{match[2]}"
        if endpoints.setdefault(name, endpoint) != endpoint:
            raise click.BadParameter(f"{name} is given two sockets")
    return endpoints


# Passes on `kms`: by a key's name, its endpoint as a config spells it.
kms_flag = click.option(
    "--kms",
    multiple=True,
    callback=_endpoints,
    metavar="NAME=ENDPOINT",
    help="The socket of this KMS key's plugin. Repeatable.",
)
