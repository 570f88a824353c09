"""A cluster's etcd, apiserver, controller-manager, scheduler and DNS, on a machine of their own."""

from pathlib import Path

import anyio

from service.sandbox import manifests
from service.sandbox.errors import SandboxError
from service.sandbox.pki import Authority, write_private
from tests.rigs.realnodes.commands import run
from tests.rigs.realnodes.machine import Machine
from tests.rigs.realnodes.site import Site

PORT, ETCD_PORT = 6443, 2379
KUBERNETES_SERVICE = "10.96.0.1"
_PKI = "/etc/kubernetes/pki"


async def start(site: Site, machine: Machine, directory: Path) -> None:
    """Leaves `kubeconfig` in `directory`. The DNS server answers from the files in its `hosts` folder."""
    address, host = machine.address, machine.host
    authority, etcd = Authority(f"{machine.name}-ca"), f"http://{address}:{ETCD_PORT}"
    for name, content in authority.apiserver_files(address, KUBERNETES_SERVICE).items():
        machine.write(f"{_PKI}/{name}", content)
    to_kubelets = authority.client("kube-apiserver", ["system:masters"])
    admin = authority.kubeconfig(f"https://{address}:{PORT}")
    write_private(directory / "kubeconfig", admin)
    (directory / "hosts").mkdir()

    # The sandbox's flags, but for those that only suit loopback or a cluster without kubelets.
    flags = dict(
        flag.partition("=")[::2] for flag in manifests.apiserver_flags(etcd, "/registry", _PKI, PORT)
    )
    flags |= {
        "--advertise-address": address,
        "--endpoint-reconciler-type": "lease",
        "--authorization-mode": "Node,RBAC",
        "--enable-admission-plugins": "NodeRestriction",
        "--kubelet-client-certificate": machine.write(f"{_PKI}/kubelet.crt", to_kubelets.certificate),
        "--kubelet-client-key": machine.write(f"{_PKI}/kubelet.key", to_kubelets.key),
        "--kubelet-preferred-address-types": "InternalIP",
    }
    host.spawn(
        "etcd",
        "--data-dir=/var/lib/etcd",
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        "--unsafe-no-fsync",
    )
    apiserver = host.spawn("kube-apiserver", *(f"{k}={v}" if v else k for k, v in flags.items()))
    # conda-forge and Debian have no CoreDNS.
    host.spawn(
        *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"),
        f"--hostsdir={directory / 'hosts'}",
    )

    async def ready() -> bool:
        try:
            await run(
                site.program("kubectl"),
                f"--kubeconfig={directory / 'kubeconfig'}",
                "get",
                "--raw=/readyz",
                env={},
            )
        except SandboxError:
            await anyio.sleep(0.5)
            return False
        return True

    await apiserver.until(ready)
    common = (
        f"--kubeconfig={machine.write('/etc/kubernetes/admin.conf', admin)}",
        "--leader-elect=false",
        "--secure-port=0",
    )
    host.spawn("kube-scheduler", *common)
    host.spawn(
        "kube-controller-manager",
        *common,
        f"--root-ca-file={_PKI}/ca.crt",
        f"--service-account-private-key-file={_PKI}/service-account.key",
    )
