"""`planekeeper keyring`: backs a keyring up, restores one without losing a key, or makes a config of one."""

import click

from service.cli.keyring import export, import_, keygen, render, show


@click.group("keyring", commands=[each.command for each in (export, import_, keygen, render, show)])
def command() -> None:
    """Back up or restore a keyring, or make a config from a backup.

    NAME is a policy's, hostedcontrolplane/NAME, or, where the policy is gone, deployment/NAME or
    statefulset/NAME.
    """
