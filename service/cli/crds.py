import click

from service.api import crd_manifest, set_crd_manifest

_CRDS = {"encryptionpolicies": crd_manifest, "encryptionpolicysets": set_crd_manifest}


@click.command("crds")
@click.argument("names", nargs=-1, type=click.Choice(list(_CRDS)))
@click.option("--all", "everything", is_flag=True, help="Both.")
def command(names: tuple[str, ...], everything: bool) -> None:
    """Print CRDs, for `kubectl apply --server-side -f -`. With no name, the EncryptionPolicy's."""
    chosen = _CRDS if everything else names or ["encryptionpolicies"]
    click.echo("---\n".join(_CRDS[name]() for name in chosen), nl=False)
