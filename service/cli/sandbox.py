"""`planekeeper sandbox`: a local management cluster and one guest, to try things on with kubectl."""

from pathlib import Path

import click

NAMESPACE = "tenant-a"
EXTRA_MODULES = ("cryptography", "grpc", "platformdirs", "rattler", "trustme")


def require_extra() -> None:
    from importlib.util import find_spec

    if find_spec("service.sandbox") is None:
        raise click.ClickException(
            "The container image leaves the sandbox out. Install Planekeeper with its `sandbox` extra, "
            "or in a checkout, run: make demo"
        )
    if missing := [module for module in EXTRA_MODULES if find_spec(module) is None]:
        raise click.ClickException(
            f"The sandbox needs {', '.join(missing)}. Install Planekeeper with its `sandbox` extra: "
            "pip install 'PATH[sandbox]', where PATH is its wheel or a checkout"
        )


@click.command("sandbox")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="An empty folder for kubeconfigs, data and logs, kept afterwards.  [default: a temporary one]",
)
@click.option("--replicas", type=click.IntRange(1, 9), default=2, show_default=True, help="Guest apiservers.")
@click.option(
    "--guest-version",
    "version",
    metavar="MINOR",
    help="The guest's Kubernetes version, from 1.29 to 1.34.  [default: 1.34]",
)
def command(directory: Path | None, replicas: int, version: str | None) -> None:
    """Run real local control planes to try Planekeeper on, until Ctrl-C."""
    require_extra()
    import tempfile

    import anyio

    from service.sandbox import SandboxError

    try:
        if directory:
            anyio.run(_serve_until_signal, directory, replicas, version)
        else:
            with tempfile.TemporaryDirectory(prefix="planekeeper-") as temporary:
                anyio.run(_serve_until_signal, Path(temporary), replicas, version)
    except SandboxError as error:
        raise click.ClickException(str(error)) from None


async def _serve_until_signal(directory: Path, replicas: int, version: str | None) -> None:
    import signal

    import anyio

    from service.sandbox.waiting import task_group

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with task_group() as tasks:
            tasks.start_soon(_serve, directory, replicas, version)
            await anext(signals)
    click.echo("Stopped.", err=True)


async def _serve(directory: Path, replicas: int, version: str | None) -> None:
    import json
    import shlex

    import anyio

    from service.api import crd_manifest, set_crd_manifest
    from service.sandbox import OWN_CRDS, Sandbox, binaries

    version = version or binaries.LATEST
    await binaries.ensure("kube-apiserver", kubernetes=version)
    kubectl = (await binaries.ensure("kubectl"))["kubectl"]
    click.echo("Starting etcd, a management cluster and a guest control plane...", err=True)
    async with Sandbox.start(directory) as sandbox:
        await sandbox.install_crds([crd_manifest(), set_crd_manifest(), *OWN_CRDS])
        guest = await sandbox.create_guest(NAMESPACE, replicas=replicas, grace=3, version=version)
        policy = sandbox.directory / "policy.yaml"
        policy.write_text(_POLICY)
        to_kms = sandbox.directory / "to-kms.json"
        patch = [{"op": "replace", "path": "/spec/key", "value": {"kms": sandbox.kms_key("vault-1")}}]
        to_kms.write_text(json.dumps(patch, indent=2))
        paths = {
            "management": sandbox.kubeconfig,
            "guest": guest.kubeconfig,
            "logs": sandbox.directory / "logs",
            "env": sandbox.directory / "env",
            "identity": sandbox.directory / "identity",
            "bin": kubectl.parent,
            "etcd": guest.etcd_url,
            "prefix": guest.etcd_prefix,
            "policy": policy,
            "to_kms": to_kms,
        }
        quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
        (sandbox.directory / "env").write_text(_ENV.format(**quoted))
        click.echo(_READY.format(namespace=NAMESPACE, **quoted))
        if not sandbox.isolated:
            click.echo("User namespaces are not allowed here, so pods share this machine's hostname.")
        await anyio.sleep_forever()


_POLICY = f"""\
apiVersion: planekeeper.io/v1alpha1
kind: EncryptionPolicy
metadata: {{name: main, namespace: {NAMESPACE}}}
spec:
  apiServer:
    name: kube-apiserver
    kubeconfig: {{secretName: admin-kubeconfig}}
  key:
    generated: {{}}
"""

_ENV = """\
export KUBECONFIG={management} PATH={bin}:"$PATH"
export GUEST={guest} ETCD={etcd} PREFIX={prefix}
export PLANEKEEPER_METRICS_BIND_ADDRESS=127.0.0.1:0 PLANEKEEPER_HEALTH_PROBE_BIND_ADDRESS=127.0.0.1:0
"""

_READY = """\
The sandbox is ready. Ctrl-C stops it.

  Management kubeconfig  {management}
  Guest kubeconfig       {guest}
  Guest's etcd           {etcd}, prefix {prefix}
  Logs                   {logs}

In another terminal:

  source {env}
  planekeeper run --escrow-recipient "$(planekeeper keyring keygen -f {identity})" &
  kubectl --kubeconfig {guest} create secret generic hello --from-literal=to=world

  # Turn encryption on, then rotate to a KMS key.
  kubectl apply -f {policy}
  kubectl -n {namespace} get encryptionpolicy main --watch
  kubectl -n {namespace} patch encryptionpolicy main --type json --patch-file {to_kms}
"""
