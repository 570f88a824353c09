"""Breadth-first search of every state, so that a counter-example is a shortest one."""

from tests.model.world import Violation, World


class CounterExample(Exception):
    pass


def explore(bounds):
    """Returns the number of states. Checks the invariants in each, and that every fault-free run finishes."""
    world = World(bounds)
    states, numbers, parents = [world.initial], {world.initial: 0}, [None]
    predecessors, unfinished_successors = [[]], []

    def fail(number, why):
        steps = []
        while parents[number] is not None:
            state, number = states[number], parents[number]
            moves = (*world.progress(states[number]), *world.faults(states[number]))
            steps.append(next(label for label, after in moves if after == state))
        raise CounterExample("\n".join([f"{bounds}:", *(f"  {step}" for step in reversed(steps)), why]))

    def visit(state, parent):
        number = numbers.get(state)
        if number is None:
            number = numbers[state] = len(states)
            states.append(state)
            parents.append(parent)
            predecessors.append([])
        return number

    for number, state in enumerate(states):
        try:
            world.check(state)
            onward = {visit(after, number) for _, after in world.progress(state)}
            for _, after in world.faults(state):
                visit(after, number)
        except Violation as violation:
            fail(number, f"Invariant {violation}")
        if not onward and not world.finished(state):
            fail(number, f"The rotation is stuck: {state}")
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
            next(n for n, count in enumerate(unfinished_successors) if count), "The rotation may never finish"
        )
    return len(states)
