"""The walks name servers and sockets that exist only in their simulation. These are the sandbox's."""

from tests.chaos.world import kms


class Words:
    """The management cluster plays the other tenant, which saves a control plane."""

    def __init__(self, sandbox, guest):
        self._port = sandbox.port
        self._meanings = {
            "https://one": guest.url,
            "https://two": sandbox.url,
            "http://etcd.one:2379": guest.etcd_url,
            "http://etcd.two:2379": sandbox.etcd_url,
            "/registry": guest.etcd_prefix,
        }

    def real(self, value, path=""):
        """Refuses an address that it does not know, so that nothing but the sandbox is ever dialled."""
        if isinstance(value, dict):
            return {name: self.real(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self.real(each, path) for each in value]
        if value is not None and path.rpartition(".")[2] == "port":
            return self._port
        if not isinstance(value, str):
            return value
        if value.startswith("unix://"):
            return kms.endpoint(value)
        if "://" in value and value not in self._meanings:
            raise LookupError(f"Nothing in the sandbox stands for {value}.")
        return self._meanings.get(value, value)
