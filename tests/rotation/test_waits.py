"""What a phase waits for besides the gate: windows, holds, slots and hooks."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.api import policy
from service.api.blockers import Blocked, Reason
from service.api.jobs import CronJob, Job
from service.keys.keyring import Phase
from service.rotation.hooks import NEXT, Hook, Run
from service.rotation.intent import Schedule
from service.rotation.waits import Deferred
from service.rotation.window import Window
from tests.rotation.simulation import GENERATED, START, Simulation, kms, local

IDLE, READ_ONLY, PROMOTE, MIGRATING, RETIRING = Phase
SATURDAY = datetime(2026, 1, 3, 2, tzinfo=UTC)


def window(schedule="0 2 * * 6", duration="4h", zone="UTC"):
    return Window.parse(policy.Window(schedule, duration, zone), START)


def utc(text):
    return datetime.fromisoformat(f"2026-{text}Z")


def on(key=GENERATED, **intent):
    simulation = Simulation().want(key, previous_keys_limit=0)
    assert simulation.settle().settled
    return simulation.want(**intent)


def reasons(step):
    return [blocker.reason for blocker in step.blockers]


@pytest.mark.parametrize(
    ("schedule", "duration", "zone", "asked", "opens"),
    [
        ("0 2 * * 6", "4h", "UTC", "01-03T01:59:59", "01-03T02:00"),
        ("0 2 * * SAT", "4h", "UTC", "01-03T02:00", None),
        ("0 2 ? * 6", "3h60m", "UTC", "01-03T05:59:59", None),
        ("0 2 * * 6", "4h", "UTC", "01-03T06:00", "01-10T02:00"),
        ("@weekly", "2d", "Asia/Kolkata", "01-01T00:00", "01-03T18:30"),
        ("0 2 * * *", "1h", "Europe/Berlin", "07-01T12:00", "07-02T00:00"),
        ("0 2 * * *", "1h", "Europe/Berlin", "12-01T12:00", "12-02T01:00"),
        # 02:30 does not exist on this day, so it opens when the clock has jumped.
        ("30 2 * * *", "1h", "Europe/Berlin", "03-29T00:00", "03-29T01:00"),
        # It stays open for four real hours, though the clock shows five, or three.
        ("0 0 * * *", "4h", "Europe/Berlin", "03-29T02:59", None),
        ("0 0 * * *", "4h", "Europe/Berlin", "10-25T02:00", "10-25T23:00"),
        # 02:30 comes twice on this day, and it opens once.
        ("30 2 * * *", "10m", "Europe/Berlin", "10-25T00:35", None),
        ("30 2 * * *", "10m", "Europe/Berlin", "10-25T01:35", "10-26T01:30"),
    ],
)
def test_a_window_opens_by_its_zones_clock(schedule, duration, zone, asked, opens):
    assert window(schedule, duration, zone).open_from(utc(asked)) == utc(opens or asked)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from(["30 2 * * *", "15 1,2,3 * * *", "*/20 * * * *", "45 23 * * *"]),
    st.sampled_from(["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"]),
    st.sampled_from(["03-29", "10-25", "04-05", "09-06", "10-04"]),
    st.integers(-12 * 60, 6 * 60),
)
def test_around_a_change_of_the_clock_the_time_that_is_promised_is_open(schedule, zone, day, minutes):
    it, asked = window(schedule, "10m", zone), utc(f"{day}T00:00") + timedelta(minutes=minutes)
    opens = it.open_from(asked)
    assert asked <= opens < asked + timedelta(hours=25)
    assert it.open_from(opens) == opens


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"schedule": "0 2 * *"}, "five fields"),
        ({"schedule": "0 0 2 * * 6"}, "five fields"),
        ({"schedule": "61 2 * * 6"}, "minute"),
        ({"schedule": "0 2 30 2 *"}, "schedule '0 2 30 2 \\*'"),
        ({"schedule": "*/0 2 * * *"}, "minute"),
        ({"schedule": "² 2 * * *"}, "schedule"),
        ({"duration": "0h"}, "duration '0h'"),
        ({"duration": "99999d"}, "duration"),
        *(({"zone": zone}, "timeZone") for zone in ("Berlin", "Europe", "../etc/passwd", "", "/etc/hosts")),
    ],
)
def test_a_bad_window_is_named(settings, named):
    with pytest.raises(Blocked, match=named):
        window(**settings)


@pytest.mark.parametrize(
    ("key", "wish"),
    [
        (GENERATED, {"trigger": "again"}),
        (GENERATED, {"key": kms("b")}),
        (GENERATED, {"resources": ("secrets", "configmaps")}),
        (GENERATED, {"schedule": Schedule(timedelta(minutes=1))}),
        (kms("a"), {"trigger": "again"}),
    ],
)
def test_a_rotation_starts_only_in_the_window_and_goes_on_after_it(key, wish):
    simulation = on(key, window=window()).want(**wish)
    simulation.now += timedelta(hours=1)
    assert reasons(simulation.settle()) == [Reason.OUTSIDE_WINDOW]
    assert (simulation.rollouts, simulation.sweeps) == (0, 0)
    simulation.now = SATURDAY
    assert simulation.step().ring.phase is not IDLE
    simulation.now += timedelta(days=1)
    assert simulation.settle().settled


def test_a_lower_limit_waits_for_the_window():
    simulation = on(previous_keys_limit=1)
    simulation.settle()
    assert reasons(simulation.want(window=window(), previous_keys_limit=0).settle()) == [
        Reason.OUTSIDE_WINDOW
    ]


def test_now_passes_the_window_for_its_own_trigger_only():
    simulation = on(window=window(), trigger="now", passes_window=True)
    assert simulation.settle().settled
    assert reasons(simulation.want(kms("b")).settle()) == [Reason.OUTSIDE_WINDOW]


def test_a_rotation_that_is_wanted_meanwhile_waits_for_the_next_window():
    simulation = on(trigger="again").until(PROMOTE)
    assert reasons(simulation.want(kms("b"), window=window()).settle()) == [Reason.OUTSIDE_WINDOW]


@pytest.mark.parametrize("bad", [False, True])
def test_repairs_and_owed_sweeps_wait_for_neither_a_window_nor_a_slot(bad):
    simulation = Simulation({"secrets": (local("a"),)}).want(local("a"))
    original = simulation.revision
    simulation.want(kms("b")).settle()
    simulation.want(kms("c"), window=Blocked(Reason.INVALID_SPEC, "bad").blocker if bad else window())
    simulation.revert_to(original)
    steps = [simulation.step(may_start=False) for _ in range(4)]
    assert (simulation.names(), sum(step.sweep for step in steps)) == (["b", "a"], 1)
    assert (simulation.ring.phase, simulation.ring.sweep_owed) == (IDLE, False)


def test_a_new_key_id_and_a_revocation_do_not_wait_for_the_window():
    simulation = on(kms("a"), window=window())
    simulation.key_ids = {"a": "new"}
    assert simulation.step(may_start=False).ring.phase is MIGRATING
    simulation.settle()
    assert simulation.want(kms("b"), revoked_keys=frozenset("a")).settle().settled
    assert simulation.names() == ["b"]


@pytest.mark.parametrize("providers", [None, {"secrets": (local("a"),)}])
@pytest.mark.parametrize("wish", [{"window": window()}, {"hold_before": frozenset([READ_ONLY])}])
def test_a_first_contact_that_has_to_wait_writes_nothing_even_to_adopt(providers, wish):
    with pytest.raises(Deferred):
        Simulation(providers).want(local("a"), **wish).decide()


def test_an_approval_of_read_only_deploy_passes_one_rotation_of_one_wish():
    simulation = Simulation().want(hold_before=frozenset([READ_ONLY]))
    with pytest.raises(Deferred) as deferred:
        simulation.decide()
    tokens = {deferred.value.blocker.approval}
    assert simulation.want(approvals=frozenset(tokens)).settle().settled
    for wish in ({"trigger": "again"}, {"key": kms("b")}):
        (hold,) = simulation.want(**wish).settle().blockers
        assert (simulation.rollouts, hold.approval in tokens) == (0, False)
        tokens.add(hold.approval)
    assert simulation.want(approvals=frozenset(tokens)).settle().settled


class Jobs:
    """The Jobs that the hooks make, read as the controller reads them."""

    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"ttlSecondsAfterFinished": 0}}
    cron_job = msgspec.convert({"metadata": {"name": "backup"}, "spec": {"jobTemplate": template}}, CronJob)

    def __init__(self, simulation, *phases):
        self.simulation, self.states, self.made = simulation, {}, []
        simulation.want(hooks=tuple(Hook(phase, "backup") for phase in phases))

    def run(self, steps=12):
        simulation = self.simulation
        for _ in range(steps):
            simulation.now += timedelta(seconds=1)
            intent, ring = simulation.intent, simulation.ring
            hooks = {intent.job_name(h, ring): h for h in intent.hooks if h.before in NEXT[ring.phase]}
            runs = {name: Run.of(hook, name, self._job(name), self.cron_job) for name, hook in hooks.items()}
            step = simulation.want(hook_runs=runs).step()
            for job in step.jobs:
                self.made.append(job)
                self.states[job["metadata"]["name"]] = "Running"
        return step

    def end(self, state="Complete"):
        self.states[self.made[-1]["metadata"]["name"]] = state

    def _job(self, name):
        status = {"conditions": [{"type": self.states.get(name, ""), "status": "True", "reason": "Backoff"}]}
        return (
            msgspec.convert({"metadata": {"name": name}, "status": status}, Job)
            if name in self.states
            else None
        )


def test_each_hook_runs_once_for_each_rotation_and_before_its_phase():
    simulation = on()
    jobs = Jobs(simulation, READ_ONLY, PROMOTE, MIGRATING, RETIRING)
    assert (jobs.run().settled, jobs.made) == (True, [])
    for trigger in ("one", "two"):
        simulation.want(trigger=trigger)
        for before in (IDLE, READ_ONLY, PROMOTE, MIGRATING):
            step = jobs.run()
            assert (step.ring.phase, reasons(step)) == (before, [Reason.HOOK_RUNNING])
            jobs.end()
        assert not simulation.ring.sweep_owed  # the last one's backup has everything under the new key
        jobs.run(1)
        jobs.states.clear()  # a cleaner removes them
        assert jobs.run().settled
    assert len(jobs.made) == len({job["metadata"]["name"] for job in jobs.made}) == 8
    assert jobs.made[0]["spec"]["ttlSecondsAfterFinished"] == 86400


def test_a_failed_job_stalls_by_name_until_it_is_deleted():
    jobs = Jobs(on(trigger="again"), PROMOTE)
    jobs.run()
    jobs.end("Failed")
    (blocker,) = jobs.run().blockers
    assert (blocker.reason.stalls, next(iter(jobs.states)) in blocker.message, len(jobs.made)) == (
        True,
        True,
        1,
    )
    jobs.states.clear()
    jobs.run()
    jobs.end()
    assert jobs.run().settled


def test_a_hook_waits_for_the_approval_and_a_long_name_fits_a_label():
    jobs = Jobs(on(trigger="again", hold_before=frozenset([PROMOTE])), PROMOTE)
    assert (reasons(jobs.run()), jobs.made) == ([Reason.AWAITING_APPROVAL], [])
    assert len(Hook(READ_ONLY, "x" * 52).job_name(None, "owner", "")) <= 63
