"""What befalls nodes in the middle of a rotation. The world checks the invariants at each tick."""

import base64
from functools import partial

import pytest

from service.workloads import hosts
from service.workloads.hosts import ORDER_SECRET, REPORTS_SECRET, Report
from tests.staticpods.world import FLAGS, KEYRING, World, by_hand, keys_in, mirror, with_another_key


@pytest.fixture
def make(monkeypatch):
    return partial(World, monkeypatch)


@pytest.fixture
async def world(make):
    """Idle, on a key of ours."""
    world = make([by_hand("old")] * 3)
    await world.ready()
    return world


async def rotate_until(world, phase):
    world.rotate()
    await world.until(lambda: world.phase == phase)


async def half_swept(world):
    world.rotate()
    await world.until(lambda: world.sweeping and len(world.sweeping["left"]) == 4)


async def test_the_flags_are_asked_for_only_once_every_node_has_the_file(make):
    world = make()
    late, world.nodes[2].agent = world.nodes[2].agent, None
    await world.until(lambda: world.says("AttestationFailed", "node cp-3"))
    assert ORDER_SECRET not in world.secrets
    world.nodes[2].agent = late
    await world.tick()
    assert world.says("NotMounted", "change no flag")
    await world.until(lambda: world.says("NotMounted", "Every node has the file"))
    assert [keys_in(node.file.content) for node in world.nodes] == [["identity"]] * 3
    world.nodes[2].agent = None
    await world.until(lambda: world.says("NotMounted", "change no flag"), ticks=1)
    world.nodes[2].agent = late
    for node in world.nodes:
        await world.stays(3)
        assert world.ring is None
        node.rewire()
    await world.ready()
    assert world.sweeps == 1, "a sweep rewrites our own Secrets too, which must not void it"


async def test_a_node_that_got_its_flags_too_early_is_given_the_file(make):
    world = make()
    world.nodes[0].rewire()
    assert not world.nodes[0].serving
    await world.until(lambda: world.nodes[0].serving)


async def test_files_that_differ_by_hand_are_all_adopted(make):
    world = make([by_hand("a", "b"), by_hand("b", "a", "c"), by_hand("a", "b", "d")])
    await world.until(lambda: world.ring)
    assert {"a", "b", "c", "d"} < set(keys_in(world.order.config))
    await world.ready()


@pytest.mark.parametrize("old", [False, True])
async def test_a_config_that_lies_elsewhere_is_never_shadowed_by_an_empty_one(make, old):
    world = make([by_hand("a")] * 3, old=old)
    for node in world.nodes:
        node.mirror = mirror(node.name, host="/etc/kubernetes/pki")
        node.file.write(None)
    await world.stays(3)
    assert world.says("ConfigUnreadable", "copy it there")
    assert ORDER_SECRET not in world.secrets
    for node in world.nodes:
        node.file.write(by_hand("a"))
    await world.until(lambda: world.says("NotMounted", "Every node has the file"))


async def test_a_copy_that_is_not_what_the_apiserver_runs_does_not_pass(make):
    world = make([by_hand("a")] * 3)
    node = world.nodes[1]
    node.mirror, node.reloads, node.damaged = mirror(node.name, host="/elsewhere"), False, True
    node.file.write(by_hand("b"))
    await world.stays(3)
    assert world.says("ConfigUnreadable", "node cp-2")


@pytest.mark.parametrize("silent", ["on", "agent"])
async def test_nothing_is_adopted_while_a_node_is_silent(make, silent):
    world = make([by_hand("a")] * 3, paused=True)
    await world.tick()
    setattr(world.nodes[1], silent, None)
    world.spec["paused"] = False
    await world.stays(5)
    assert world.ring is None
    assert "cp-2" in world.status.blockers[0].message


@pytest.mark.parametrize("phase", ["ReadOnlyDeploy", "WritePromote", "Migrating", "Retiring"])
async def test_a_node_that_is_down_holds_the_gate_whatever_its_mirror_says(world, phase):
    await rotate_until(world, phase)
    world.nodes[1].on = False
    await world.stays()
    assert world.says("PodNotReady", "kube-apiserver-cp-2 is not ready: it does not answer")
    world.nodes[1].on = True
    world.nodes[1].restart()
    await world.ready()


async def test_a_report_counts_only_while_its_agent_confirms_it(world):
    await half_swept(world)
    node = world.nodes[0]
    node.agent = None
    await world.stays()
    assert world.says("AttestationFailed", "cp-1 did not confirm")
    node.start_agent()
    await world.ready()


async def test_an_edit_that_is_undone_unseen_still_voids_the_sweep(world):
    await half_swept(world)
    node, sweeps = world.nodes[0], world.sweeps
    ours, node.damaged = node.file.content, True
    node.file.write(node.file.past[-2])
    world.stored[4] = keys_in(node.file.content)[0]  # as if it had been loaded meanwhile
    node.file.write(ours)
    await world.ready()
    assert world.sweeps == sweeps + 1


async def test_a_restart_during_a_sweep_is_seen_though_the_mirror_shows_none(world):
    await half_swept(world)
    sweeps = world.sweeps
    world.nodes[2].restart()
    await world.ready()
    assert world.sweeps == sweeps + 1


async def test_a_key_added_on_one_node_reaches_all_and_is_swept_out(world):
    node = world.nodes[1]
    node.file.write(with_another_key(node.file.content, "mine"))
    await world.until(lambda: all("mine" in keys_in(each.loaded) for each in world.nodes))
    await world.ready()
    assert "mine" not in keys_in(world.order.config)


async def test_a_file_that_is_no_config_is_left_alone_and_named(world):
    node = world.nodes[1]
    node.reloads, node.damaged = False, True
    node.file.write(b"kind: [")
    await world.stays(3)
    assert world.says("ConfigUnreadable", "config.yaml on node cp-2")
    assert node.file.content == b"kind: ["
    node.file.write(None)
    node.reloads = True
    await world.ready()


async def test_a_tool_that_keeps_putting_its_file_back_is_named_by_its_node(world):
    node, theirs = world.nodes[2], with_another_key(world.order.config, "theirs")
    for _ in range(5):
        node.file.write(theirs)
        await world.tick()
        await world.tick()
    assert world.says("RepeatedlyReverted", "node cp-3")


async def test_nodes_that_join_get_the_file_however_many_they_are(world):
    await rotate_until(world, "WritePromote")
    for _ in range(6):
        node = world.join()
        await world.until(lambda node=node: node.serving, ticks=3)
    await world.ready()


async def test_a_manifest_that_lost_its_flags_stalls_and_the_files_are_still_kept(world):
    node = world.nodes[0]
    node.damaged = True
    node.rewire([])
    world._check = lambda: None  # it writes plaintext at once, which nothing could prevent
    await world.until(lambda: world.says("NotMounted", "kube-apiserver-cp-1 does not read"))
    world.nodes[1].file.write(None)
    await world.until(lambda: world.nodes[1].file.content, ticks=3)
    assert keys_in(world.order.config)[1:] == ["identity"]
    node.rewire()
    await world.ready()


async def test_a_manifest_that_names_another_file_is_not_sent_back_without_its_keys(world):
    await rotate_until(world, "WritePromote")
    world.nodes[0].mirror = mirror("cp-1", host="/elsewhere")
    await world.stays()
    assert world.says("NotMounted", "copy the file that it does read")


async def test_a_node_that_left_holds_the_gate_while_it_serves_and_its_report_goes(world):
    gone = world.nodes[2]
    await rotate_until(world, "WritePromote")
    gone.registered = False
    await world.stays()
    assert world.says("GhostAPIServer", "cp-3")
    gone.on = False
    await world.ready()
    reports = [Report.decode(data) for data in world.secrets[REPORTS_SECRET].data.values()]
    assert [report.content for report in reports if report] == [world.order.config] * 2


async def test_a_revoked_key_is_left_in_no_secret_not_even_in_the_report_of_a_node_that_left(world):
    key = world.ring.keys[world.ring.active]

    def holders():
        secrets = {name: list(secret.data.values()) for name, secret in world.secrets.items()}
        secrets[REPORTS_SECRET] = [Report.decode(data).content for data in secrets[REPORTS_SECRET] if data]
        return {name for name, data in secrets.items() if base64.b64encode(key.secret) in b"".join(data)}

    assert holders() == {KEYRING, ORDER_SECRET, REPORTS_SECRET}
    world.nodes[2].registered = world.nodes[2].on = False
    world.spec |= {"revokedKeys": [key.name], "previousKeysLimit": 3}
    await world.until(lambda: not holders())
    await world.ready()


async def test_without_identity_leases_a_node_that_left_needs_approval(world):
    world.has_leases = False
    await rotate_until(world, "WritePromote")
    world.nodes[2].registered = world.nodes[2].on = False
    await world.stays()
    (blocker,) = world.status.blockers
    assert (blocker.reason, "cp-3" in blocker.message) == ("PodVanished", True)
    world.approvals.append(blocker.approval)
    await world.ready()


async def test_a_deleted_mirror_holds_the_gate_and_needs_no_approval(world):
    await rotate_until(world, "WritePromote")
    node = world.nodes[0]
    node.mirror = None
    await world.stays(5)
    assert world.says("PodNotReady", "shows no such mirror")
    node.mirror = mirror(node.name)
    await world.ready()


@pytest.mark.parametrize("lost", [[KEYRING], [ORDER_SECRET], [REPORTS_SECRET], [KEYRING, ORDER_SECRET]])
async def test_our_secrets_are_made_again_from_the_files(world, lost):
    await rotate_until(world, "Migrating")
    for name in lost:
        del world.secrets[name]
    await world.ready()


async def test_a_restore_of_etcd_takes_our_secrets_back_and_no_file(make):
    world = make([by_hand("old")] * 3, previousKeysLimit=1)
    await world.ready()
    backup = dict(world.secrets), dict(world.stored), dict(world.spec)
    world.rotate()
    await world.ready()
    _, older = keys_in(world.order.config)
    since = len(world.nodes[0].file.past)
    world.secrets, world.stored, world.spec = backup
    check, world._check = world._check, lambda: None  # until the restored order has caught up
    for node in world.nodes:
        node.restart()
    await world.tick()
    world._check = check
    await world.ready()
    assert older not in {keys_in(content)[0] for content in world.nodes[0].file.past[since:]}


async def test_a_local_key_is_refused_where_the_keyring_would_stay_in_plaintext(make):
    world = make([by_hand("a")] * 3, resources=["configmaps"])
    await world.tick()
    assert world.says("InvalidSpec", "add secrets")
    assert world.ring is None


@pytest.mark.parametrize("with_the_rule", [True, False])
async def test_only_the_rule_on_files_sees_an_edit_behind_a_dead_agent(world, monkeypatch, with_the_rule):
    await half_swept(world)
    node = world.nodes[0]
    node.agent = None
    world.stored[4] = keys_in(node.file.past[-2])[0]  # the old file was there, and loaded, for a minute
    node.file.write(node.file.content)
    if with_the_rule:
        await world.stays()
        node.start_agent()
        await world.ready()
    else:
        monkeypatch.setattr(hosts, "check_files", lambda *_: ())
        with pytest.raises(AssertionError, match="a key that is needed was dropped"):
            await world.ready()


def disturb(world):
    node = world.random.choice([each for each in world.nodes if each.registered])
    others = [each for each in world.nodes if each.registered and each.serving and each is not node]
    fault = world.random.choice(
        ["join", "leave", "down", "agent", "restart", "mirror", "add", "delete", "revert", "undo", "forget"]
    )
    content = node.file.content
    # An old file whose write key has been dropped loses data before anyone can know of it.
    older = [each for each in node.file.past if keys_in(each)[0] in keys_in(world.order.config)][-3:]
    if fault == "join" and len(world.nodes) < 6:
        world.join(world.random.choice([None, content]), FLAGS).damaged = node.damaged
    elif fault == "leave" and others:
        node.registered = False
    elif fault == "down" and others:
        node.on = False
    elif fault == "agent":
        node.agent = None
    elif fault == "restart":
        node.restart()
    elif fault == "mirror":
        node.mirror = mirror(node.name)
        world.arrivals.append(node.mirror.metadata.uid)
    elif fault == "add" and content:
        node.file.write(with_another_key(content, f"extra-{world.clock:.0f}"))
    elif fault == "delete":
        node.file.write(None)
    elif fault in ("revert", "undo") and older and node.on:
        node.damaged = True
        node.file.write(world.random.choice(older))
        node.restart()
        world.stored[world.random.randrange(12)] = keys_in(node.loaded)[0]
        if fault == "undo":
            node.file.write(content)
            node.loaded = content or node.loaded
    elif fault == "forget":
        world.memory, world.sweeping = type(world.memory)(), None


def heal(world):
    for node in world.nodes:
        if not node.on:
            node.restart()
        node.on = node.registered
        if not node.agent:
            node.start_agent()


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 60))]
)
async def test_no_run_of_faults_loses_a_key_or_keeps_a_rotation_from_its_end(make, seed):
    world = make([by_hand("old")] * 3, seed=seed)
    await world.until(lambda: world.ring)
    for _ in range(120):
        chance = world.random.random()
        if chance < 0.08:
            disturb(world)
        elif chance < 0.25:
            heal(world)
        elif world.status.settled:
            world.rotate()
        await world.tick()
    heal(world)
    await world.ready()
