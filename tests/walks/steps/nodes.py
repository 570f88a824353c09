"""What happens on the nodes of static pods."""

from tests.walks.steps import blame
from tests.walks.steps.registry import is_static, step
from tests.walks.world.management import data_of
from tests.walks.world.manifests import ORDER

_NODES = range(3)
_MOST_NODES = 4


def _node(plane, number):
    return plane.listed[number % len(plane.listed)] if plane.kind == "StaticPod" else None


@step(0.7, with_a_copy=(False, True), suits=is_static)
def join_node(world, plane, with_a_copy):
    if (first := _node(plane, 0)) and len(plane.listed) < _MOST_NODES:
        plane.join(first.file.content if with_a_copy or not plane.keyring else None)


@step(number=_NODES, ago=(1, 2, 3, 1000), suits=is_static)
def revert_host_file(world, plane, number, ago):
    if node := _node(plane, number):
        with blame.meddling(world, plane):
            node.file.write(
                data_of(plane.backup(ago).secrets.get(ORDER)).get("config.yaml", world.first_config)
            )


@step(0.7, number=_NODES, running=(False, True), suits=is_static)
def run_agent(world, plane, number, running):
    if node := _node(plane, number):
        node.agent = None
        if running:
            node.start_agent()


def start_agents(plane):
    for node in plane.listed if plane.kind == "StaticPod" else ():
        if not node.agent:
            node.start_agent()
