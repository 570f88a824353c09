import socket
from pathlib import Path

import pytest

from service.sandbox.network import free_port, loopback_range


@pytest.fixture
def address():
    with loopback_range() as addresses:
        yield next(addresses)


def test_a_free_port_is_given_once_and_is_none_that_the_kernel_gives_out(address):
    lowest, highest = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())

    ports = {free_port(address) for _ in range(500)}

    assert len(ports) == 500
    assert ports.isdisjoint(range(lowest, highest + 1))


def test_the_preferred_port_is_given_unless_something_listens_there(address):
    port = free_port(address)
    assert free_port(address, port) == port

    with socket.create_server((address, port)):
        assert free_port(address, port) != port
