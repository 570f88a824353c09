import click

from service.api import crd_manifest


@click.command("crds")
def command() -> None:
    """Print the EncryptionPolicy CRD, for `kubectl apply --server-side -f -`."""
    click.echo(crd_manifest(), nl=False)
