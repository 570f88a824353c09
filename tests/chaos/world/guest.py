"""The guest cluster: its etcd, its clients, and the oracle that judges it."""

from tests.chaos.world import ciphers
from tests.chaos.world.clients import Clients
from tests.chaos.world.etcd import Etcd
from tests.oracle.observation import is_a_test


class Guest:
    name = "one"
    reachable = True

    def __init__(self, real, clock, kms, oracle):
        self.real, self.clock, self.kms, self.oracle = real, clock, kms, oracle
        self.etcd, self.clients = Etcd(real), Clients(real)
        self.out_of_sight = set()  # resources that were switched off before the controller could know of them
        self.sockets = {}  # by KMS name, those that it may have been written through

    @property
    def refuses_the_copy(self):
        """etcd is asked, as a restore brings a tenant's admission policy back."""
        return "admission" * any("/validatingadmissionpolicybindings/" in key for key in self.etcd.snapshot)

    def opens(self, provider, data):
        """For a process that has nothing in its caches."""
        if provider.endpoint:
            version = self.kms.version_of(data)
            return bool(version) and self.kms.decrypts(provider.endpoint, version)
        return ciphers.opens_locally(provider, data)

    def may_open(self, provider, data):
        """For a process that runs. Nothing shows which data keys it has cached."""
        if provider.endpoint:
            return self.kms.has_reached(provider.endpoint, self.kms.version_of(data))
        return ciphers.opens_locally(provider, data)

    def data(self):
        return [value for value in self.etcd.values.values() if not is_a_test(value.resource)]
