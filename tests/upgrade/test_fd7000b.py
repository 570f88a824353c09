"""What release fd7000b left behind is taken over with no change, in every phase and delivery.

That release's own code made fd7000b.json.xz, with throw-away keys, in the walks' world. `xz -dc` shows it.
To make it again, put together `service` of fd7000b, `tests` of 4f44d08, and from the commit that added this
file tests/upgrade, tests/walks/scenario.py and tests/support/clock.py. Then run
`python -m tests.upgrade.freeze` there. Never make it with later code.
"""

import itertools
import json

import pytest

from service.keys import keyring_format, revision
from tests.upgrade import states
from tests.walks.scenario import IDLE, PHASES, PROMOTE
from tests.walks.world.management import POLICIES
from tests.walks.world.world import Setup

ROTATIONS = states.load()


def phase_of(state):
    return json.loads(state["keyring"]).get("phase", IDLE)


def status_of(state):
    return state["objects"][POLICIES][0]["status"]


def is_at_rest(state):
    return phase_of(state) == IDLE and not status_of(state).get("blockers")


def cases(wanted):
    return pytest.mark.parametrize(
        ("name", "number"),
        [
            pytest.param(name, number, id=f"{name}-{number}-{phase_of(state)}")
            for name, rotation in ROTATIONS.items()
            for number, state in enumerate(rotation["states"])
            if wanted(state)
        ],
    )


def planted(start, name, number):
    rotation = ROTATIONS[name]
    return states.plant(start(setup=Setup(**rotation["setup"])), rotation["states"][number])


def changes(items):
    return [item for item, _ in itertools.groupby(items)]


def every(kind, waits):
    return list(dict.fromkeys(each for wait in waits for each in wait[kind]))


def contains(whole, part):
    if isinstance(part, dict):
        return all(name in whole and contains(whole[name], value) for name, value in part.items())
    return whole == part


def finish(it):
    """Returns what is delivered and waited for from now on, and how many processes begin."""
    deliveries, waits, before = [states.delivery(it)], [], set(it.guest.processes)
    processes = set()

    def is_ready():
        deliveries.append(states.delivery(it))
        waits.append(states.waits(it))
        processes.update(it.guest.processes)
        states.let_pass(it)
        return it.ready

    it.until(is_ready)
    return changes(deliveries), waits, len(processes - before)


@pytest.mark.parametrize("name", ROTATIONS)
def test_each_keyring_is_opened_whole(name):
    assert {phase_of(state) for state in ROTATIONS[name]["states"]} == set(PHASES)
    for state in ROTATIONS[name]["states"]:
        written = json.loads(state["keyring"])
        assert name.endswith(f"format{written.pop('version')}")
        assert contains(
            json.loads(keyring_format.encode(keyring_format.decode(state["keyring"].encode()))), written
        )


@pytest.mark.parametrize("name", ROTATIONS)
def test_each_keyring_gives_the_very_same_config_and_secret_name(name):
    render = revision.for_rollout if name.startswith("Rollout") else revision.for_reload
    for state in ROTATIONS[name]["states"]:
        rendered = render(keyring_format.decode(state["keyring"].encode()))
        assert rendered.config.decode() == state["delivery"]["config"]
        if render is revision.for_rollout:
            assert (
                state["delivery"]["secret"] == f"planekeeper-config-deployment-kube-apiserver-{rendered.name}"
            )


@cases(is_at_rest)
def test_a_control_plane_at_rest_is_left_as_it_is(start, name, number):
    it, state = planted(start, name, number), ROTATIONS[name]["states"][number]
    it.await_a_check()
    assert (it.ready, it.condition("Verified")["status"]) == (True, "True")
    assert (it.deliveries, it.phases, it.sweeps, states.waits(it)) == ([], [], 0, state["waits"])
    for field in ("activeKey", "previousKeys", "resources", "history", "lastRotationTime", "keyCreationTime"):
        assert it.status.get(field) == status_of(state).get(field)


@cases(lambda state: not is_at_rest(state))
def test_a_rotation_ends_with_the_same_approvals_and_hooks_and_no_extra_restart(start, name, number):
    state, *_ = theirs = ROTATIONS[name]["states"][number:]
    their_deliveries, their_waits = changes(s["delivery"] for s in theirs), [s["waits"] for s in theirs]
    it = planted(start, name, number)
    jobs = set(it.jobs)
    if any(state["waits"].values()):
        it.until(lambda: it.reasons in (["AwaitingApproval"], ["HookRunning"]), ticks=5).tick()
        assert (states.waits(it), set(it.jobs), it.phases, it.deliveries) == (state["waits"], jobs, [], [])

    deliveries, waits, started = finish(it)
    restarts = (len(their_deliveries) - 1) * it.plane.replicas if name.startswith("Rollout") else 0
    assert (len(deliveries), started) == (len(their_deliveries), restarts)
    for kind in ("tokens", "jobs"):
        assert len(every(kind, waits)) == len(every(kind, their_waits))
    if phase_of(state) != IDLE:  # before that, the new key and its trial have yet to be named
        assert (deliveries, every("tokens", waits)) == (their_deliveries, every("tokens", their_waits))
    assert (it.history, it.stored()) == (["Completed"] * 2, set(it.configured()))
    assert it.sweeps <= 2, "one for the rotation, and one after a wait before Retiring"


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_promotion_that_no_pod_has_loaded_yet_goes_on(start, name):
    theirs = ROTATIONS[name]["states"]
    number = [phase_of(state) for state in theirs].index(PROMOTE)
    it = planted(start, name, number - 1)
    reports = it.plane.secret("planekeeper-host-reports")
    states.put_objects(it, theirs[number])
    if reports:
        it.plane.put("secrets", reports)
    assert (it.tick(2, frozen=True).phase, it.deliveries) == (PROMOTE, [])
    deliveries, _, _ = finish(it)
    assert deliveries == changes(state["delivery"] for state in theirs[number:])
