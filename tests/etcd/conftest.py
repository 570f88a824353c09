from contextlib import ExitStack

import pytest

from service.sandbox.etcd import Etcd
from service.sandbox.etcd_cluster import EtcdCluster
from service.sandbox.network import loopback_range
from service.sandbox.processes import ProcessGroup


@pytest.fixture
def machine():
    """Processes and addresses, with no apiserver."""
    with ExitStack() as stack:
        yield stack.enter_context(ProcessGroup.open()), stack.enter_context(loopback_range())


@pytest.fixture
async def etcd(machine, tmp_path):
    processes, addresses = machine
    return await Etcd.start(processes, tmp_path, next(addresses))


@pytest.fixture
def make_cluster(machine, tmp_path):
    processes, addresses = machine

    async def make(members=3, flags=(), *, advertised=None, **options):
        taken = [next(addresses) for _ in range(members)]
        quick = ["--heartbeat-interval=50", "--election-timeout=250"] if members == 1 else []
        cluster = EtcdCluster(processes, tmp_path / taken[0], taken, [*quick, *flags], **options)
        for member in cluster.members:
            member.advertised = advertised
        await cluster.create()
        return cluster

    return make
