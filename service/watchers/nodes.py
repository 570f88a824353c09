"""Turns a stream of node updates, nearly all of them heartbeats, into changes of topology."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from service.api.nodes import Node, Signals, Traits, Workers, signals_of, workers_of
from service.watchers.informer import Change, Informer

_ENOUGH = 3  # no signal tells three nodes of a role from more


class TopologyWatcher(Collector):
    def __init__(self, nodes: Informer[Node], on_change: Callable[[], None]) -> None:
        self._synced = nodes.synced
        self._on_change = on_change
        self._traits: dict[str, Traits] = {}
        self._census: Counter[Traits] = Counter()
        self._signals: Signals | None = None
        self.workers = Workers(several=False)
        nodes.subscribe(self._node_changed)

    @property
    def signals(self) -> Signals | None:
        """None until the whole list of nodes is in, and while it is empty."""
        return self._signals if self._synced.is_set() else None

    def _node_changed(self, change: Change[Node]) -> None:
        # Not `change.old`: a deletion carries the node's last labels, which may never have been counted.
        old = self._traits.pop(change.latest.name, None)
        new = change.new.traits if change.new else None
        if new is not None:
            self._traits[change.latest.name] = new
        if new == old:
            return
        if old is not None:
            self._census -= Counter([old])
        if new is not None:
            self._census[new] += 1
        nodes = [traits for traits, count in self._census.items() for _ in range(min(count, _ENOUGH))]
        topology = signals_of(node.roles for node in nodes), workers_of(nodes)
        if topology != (self._signals, self.workers):
            self._signals, self.workers = topology
            self._on_change()

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily(
            "planekeeper_topology_signal", "1 if the nodes' roles make this signal true.", labels=["signal"]
        )
        if signals := self.signals:
            for name, value in signals.by_name().items():
                gauge.add_metric([name], value)
        yield gauge
