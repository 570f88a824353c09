"""Prints what happens in a walk."""

from tests.oracle import configs, sealed, values
from tests.walks.world.escrow import IDENTITIES


class Trace:
    def __init__(self):
        self._last = {}

    def stepped(self, world, step):
        print(f"{world.time:6.0f} >>> {step}")

    def reconciled(self, world, namespace, decision):
        """Only where something has changed."""
        plane, status = world.planes.get(namespace), decision.status
        if not plane:
            return
        data = sorted(plane.guest.data())
        stored = sorted({f"{value.resource}={values.label(value.data)}" for value in data} - _PLAIN)
        copy = sealed.keys_in(sealed.stored_copy(plane.guest.etcd.values.values()), (*IDENTITIES.values(),))
        ring = f"{status.ring.phase} {status.ring.serial}" if status.ring else "no keyring"
        actions = [type(each).__name__ for each in decision.actions]
        lines = [
            f"{namespace}: {ring}{', Ready' * status.settled} {actions}",
            *(f"{each.reason}: {each.message}" for each in status.blockers),
            *(f"Event {each.reason}: {each.message}" for each in status.notices),
            f"pods {[_pod(pod) for pod in plane.pods]}, next {[_keys(each) for each in plane.upcoming()]}",
            f"etcd {stored}, sealed {[each.key for each in copy]}, Escrowed: {status.escrowed.reason}",
        ]
        if lines != self._last.get(namespace):
            print(f"{world.time:6.0f} " + "\n         ".join(lines))
        self._last[namespace] = lines


_PLAIN = {f"{name}=plaintext" for name in ("namespaces", "customresourcedefinitions.apiextensions.k8s.io")}


def _pod(pod):
    state = "ghost" if pod.ghost else "ready" if pod.ready else "unready"
    return f"{pod.name} {state} {_keys(pod.process.config) if pod.process else 'stopped'}"


def _keys(config):
    return " ".join(f"{','.join(names)}={list(keys)}" for names, keys in configs.sections(config))
