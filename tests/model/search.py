"""Breadth-first search of every state, so that a counter-example is a shortest one."""

from tests.model import faults, invariants
from tests.model.invariants import Violation
from tests.model.world import World


class CounterExample(Exception):
    pass


def explore(bounds):
    """Returns the number of states. Checks the invariants in each, and that every fault-free run finishes."""
    try:
        world = World(bounds)
    except Violation as violation:
        raise CounterExample(f"{bounds}, before any fault:\n{violation}") from None
    states, numbers, parents = [world.initial], {world.initial: 0}, [None]
    predecessors, unfinished_successors = [[]], []

    def fail(number, why):
        steps, last = [], states[number]
        while parents[number] is not None:
            number, label = parents[number]
            steps.append(f"  {label}")
        secrets = [each.content for each in last.secrets]
        raise CounterExample(
            "\n".join([f"{bounds}:", *reversed(steps), f"leaving {last.pods} {secrets}", why])
        )

    def visit(label, state, parent):
        state = state.without_spent_excuses()
        number = numbers.get(state)
        if number is None:
            number = numbers[state] = len(states)
            states.append(state)
            parents.append((parent, label))
            predecessors.append([])
        return number

    for number, state in enumerate(states):
        try:
            invariants.always(state)
            onward = {visit(label, after, number) for label, after in world.progress(state)}
            for label, after in faults.moves(world, state):
                visit(label, after, number)
            if not onward and not world.is_finished(state):
                fail(number, f"The rotation is stuck: {world.finish(state, world.begin(state))[1].blockers}")
        except Violation as violation:
            fail(number, str(violation))
        unfinished_successors.append(len(onward))
        for successor in onward:
            predecessors[successor].append(number)

    # A state finishes if all its successors do. Whatever this leaves over leads to a cycle.
    finishing = [number for number, count in enumerate(unfinished_successors) if not count]
    for number in finishing:
        for predecessor in predecessors[number]:
            unfinished_successors[predecessor] -= 1
            if not unfinished_successors[predecessor]:
                finishing.append(predecessor)
    if len(finishing) < len(states):
        fail(
            max(n for n, count in enumerate(unfinished_successors) if count), "The rotation may never finish"
        )
    return len(states)
