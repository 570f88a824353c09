"""Runs one rotation with a fault in each of its four phases, and judges it."""

import os
import random
import secrets

from service.keys.keyring import Phase
from tests.faults import faults
from tests.faults.rig import Moment

PHASES = (Phase.READ_ONLY_DEPLOY, Phase.WRITE_PROMOTE, Phase.MIGRATING, Phase.RETIRING)
SEED = os.environ.get("PLANEKEEPER_FAULT_SEED", "1")


def row(name):
    return [name] * len(PHASES)


async def rotate_through(rig, names, report, **spec):
    """`names` are those of the faults, one for each phase."""
    moments = random.Random(f"{SEED}{names}").sample([Moment.STORED, Moment.DELIVERED, Moment.ATTESTING], 3)
    moments.insert(PHASES.index(Phase.MIGRATING), Moment.SWEEPING)
    traffic, checks = rig.plane.traffic, {}
    before = await rig.policy.ready(timeout=400)
    reads, writes, completions = traffic.reads, traffic.writes, rig.completions
    rig.stop_at(zip(PHASES, moments, strict=True))
    try:
        async with rig.plane.under_traffic(strict=False):
            await rig.policy.set(rotation={"trigger": secrets.token_hex(4)}, **spec)
            for phase, moment, name in zip(PHASES, moments, names, strict=True):
                assert await rig.stopped() is phase is rig.phase
                assert (await rig.plane.keyring()).phase is phase
                checks[f"{name} in {phase} ({moment.name})"] = await getattr(faults, name)(rig)
                rig.resume()
            after = await rig.policy.ready(timeout=400)
    finally:
        rig.reset()

    missed = [cell for cell, struck in checks.items() if not struck()]
    assert not missed, f"these faults did not strike: {missed}"
    assert not rig.early, f"Completed, or a key dropped, while etcd held {rig.early}"
    assert rig.completions == completions + 1
    assert after["activeKey"] != before["activeKey"]
    assert "previousKeys" not in after
    assert traffic.writes > writes
    await rig.plane.assert_all_under(after["activeKey"])
    assert '"exception"' not in rig.controller.log()
    report(f"faults: {traffic.reads - reads} reads, {traffic.writes - writes} writes: {', '.join(checks)}")
