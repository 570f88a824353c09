"""What a topology asks of `spec.infra`. No I/O."""

from dataclasses import dataclass

from service import documents
from service.api.kubevirt import PLACEMENT_ANNOTATION, Infra, KubeVirt
from service.api.meta import Json
from service.api.nodes import Signals, Workers


@dataclass(frozen=True, slots=True)
class Decision:
    patch: Json  # a merge patch; empty if the object is right
    changes: str  # the patch in words
    wrong_replicas: str  # why `replicas` is wrong, if the patch corrects it
    cannot_spread: str  # why a user's `replicas`, which stays, does not fit


def needs_single_replica(signals: Signals, workers: Workers) -> bool:
    """Two control-plane nodes are not highly available, but a drain of one needs virt-api on the other."""
    if signals.control_plane_node_exists:
        return not signals.control_plane_multi_node
    return not workers.several


def decide(kubevirt: KubeVirt, signals: Signals, workers: Workers | None = None) -> Decision:
    """Raises `DocumentError` if `spec.infra` is malformed. Without `workers`, only labelled ones count."""
    workers = workers or Workers(signals.infrastructure_highly_available)
    fields = kubevirt.spec.infra or {}
    infra = documents.convert(fields, Infra)
    marked = PLACEMENT_ANNOTATION in kubevirt.metadata.annotations
    # A placement that we added becomes the user's as soon as they put something in it.
    users_placement = infra.node_placement is not None and not (marked and infra.node_placement == {})
    our_placement = not users_placement and not signals.control_plane_node_exists
    if workers.several_but_for_a_drain and infra.replicas is None and infra.node_placement is not None:
        workers = Workers(
            several=True
        )  # to scale down now could leave only the replica that is being drained
    single = needs_single_replica(signals, workers)
    nodes = _describe(signals, workers)

    edits: Json = {}
    wrong_replicas = cannot_spread = ""
    if infra.replicas is not None and infra.replicas >= 2:
        # Any placement lifts KubeVirt's affinity for control-plane nodes, and opens the workers to it.
        if single and not (users_placement and workers.several):
            cannot_spread = f"spec.infra.replicas is {infra.replicas}, which cannot be spread over {nodes}."
    elif infra.replicas != (wanted := 1 if single else None):
        edits["replicas"] = wanted
        wrong_replicas = (
            f"spec.infra.replicas is {_word(infra.replicas)}, but should be {_word(wanted)} with {nodes}."
        )
    if not users_placement and our_placement != (infra.node_placement is not None):
        edits["nodePlacement"] = {} if our_placement else None

    patch: Json = {}
    if edits:
        emptied = all(value is None for value in (fields | edits).values())
        patch["spec"] = {"infra": None if emptied else edits}
    if marked != our_placement:
        patch["metadata"] = {"annotations": {PLACEMENT_ANNOTATION: "true" if our_placement else None}}
    changes = " and ".join(f"spec.infra.{name} is now {_word(value)}" for name, value in edits.items())
    return Decision(patch, changes and f"With {nodes}, {changes}.", wrong_replicas, cannot_spread)


def _describe(signals: Signals, workers: Workers) -> str:
    if signals.control_plane_node_exists:
        return (
            "two or more control-plane nodes"
            if signals.control_plane_multi_node
            else "one control-plane node"
        )
    return f"no control-plane node and {'two or more' if workers.several else 'fewer than two'} workers"


def _word(value: object) -> str:
    return "unset" if value is None else str(value)
