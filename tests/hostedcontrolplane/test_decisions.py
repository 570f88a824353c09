"""Recovery of adopted keys, IBM's list, status and the observer's judgement, with no I/O."""

from datetime import timedelta

import msgspec
import pytest
from msgspec.structs import replace

from service.api.blockers import Blocked, Reason
from service.api.hypershift import EncryptionStatus, IbmKey, KeyReference, Migration
from service.hypershift import ibm as key_lists
from service.hypershift import names, recovery, status
from service.hypershift.sightings import Server, Sighting, left_behind
from service.hypershift.sources import aescbc_key, source_of
from service.keys import retention
from service.keys.key import PLAINTEXT, Key
from service.keys.keyring import Entry, Phase, Rotation
from service.keys.revision import FoundConfig
from service.keys.wish import Wish
from service.reconcilers.hostedcontrolplane.status import merge_patch
from service.rotation.status import Status
from tests.hostedcontrolplane.planes import (
    CONDITION,
    IMAGES,
    NOW,
    as_hypershift,
    azure,
    azure_key,
    ibm,
    ibm_entry,
    key,
    model,
    ring_of,
)

ONE, TWO, THREE = (key(azure(version, keyVaultType="ManagedHSM")) for version in "123")


def recovered(keys, plane, sidecars=(), secret_names=None):
    found = FoundConfig.parse(as_hypershift(*keys)[0], "a test", {})
    (config,) = recovery.described(
        [found], None, plane, list(map(source_of, sidecars)), secret_names or {}, IMAGES
    )
    return list(config.providers["secrets"][:-1])


def test_adopted_keys_are_recovered_from_sidecars_the_spec_and_the_status():
    shown = {"secretEncryption": {"targetKey": {"provider": "Azure", "azure": azure_key("3")}}}
    plane = model(azure("9", backupKey=azure_key("2")), status=shown)
    assert recovered([ONE, TWO, THREE], plane, [ONE]) == [ONE, TWO, THREE]


def test_a_key_with_no_sidecar_at_all_is_recovered_from_the_spec():
    assert recovered([ONE, TWO], model(azure("1", backupKey=azure_key("2")))) == [ONE, TWO]


def test_a_key_that_matches_no_name_stalls_whatever_listens_on_its_socket():
    with pytest.raises(Blocked, match=ONE.name) as raised:
        recovered([ONE], model(azure("2")), [TWO])
    assert raised.value.blocker.reason is Reason.UNKNOWN_CONFIG


def test_an_aes_key_gets_a_fingerprint_only_if_its_secret_is_known():
    known, unknown = aescbc_key("known", b"\xf1" * 32), aescbc_key("unknown", b"\xf2" * 32)
    found = recovered([known, unknown], model(None), secret_names={names.sha256(known.secret): "known"})
    assert found == [known, Key("aescbc", unknown.name, unknown.secret)]


def entries(*versions):
    return tuple(
        msgspec.convert(ibm_entry(*v) if isinstance(v, tuple) else ibm_entry(v), IbmKey) for v in versions
    )


def plan(wanted, held=None, *, running=()):
    ring = ring_of(key(ibm(*held)), swept_at=NOW) if held else None
    return key_lists.held_until_swept(
        entries(*wanted), ring, [entries(*each) for each in running], delivered=True
    )


def test_a_change_past_the_first_ibm_entry_is_a_new_version_of_the_key():
    ring = ring_of(key(ibm(1)), swept_at=NOW)
    assert key_lists.is_new_version(source_of(key(ibm(1, 2))), ring)
    assert not key_lists.is_new_version(source_of(key(ibm(1))), ring)


@pytest.mark.parametrize("wanted", [[2], [(1, "other"), 2]], ids=["dropped", "altered"])
def test_an_ibm_entry_stays_as_it_is_until_a_sweep_has_retired_it(wanted):
    assert plan(wanted, [1, 2]) == entries(1, 2)


def test_an_ibm_entry_is_retired_only_straight_after_a_whole_sweep():
    ring, wish = ring_of(key(ibm(1, 2)), swept_at=NOW), Wish(key=key(ibm(1, 2)), after_sweep=key(ibm(2)))
    assert retention.has_excess(ring, wish)
    assert source_of(retention.retained(ring, wish, NOW).keys[ring.active]).key_list == entries(1, 2)
    assert source_of(retention.without_excess(ring, wish).keys[ring.active]).key_list == entries(2)


def test_old_pods_do_not_bring_a_retired_ibm_entry_back():
    assert plan([2], [2], running=[[1, 2]]) == entries(2)


def test_ibm_entries_that_only_running_sidecars_hold_are_kept():
    assert plan([2], running=[[1, 2]]) == plan([2], [2], running=[[1]]) == entries(1, 2)


def test_an_ibm_list_that_has_never_written_can_be_replaced():
    target = key(ibm(1))
    ring = ring_of(target, target=target.id, phase=Phase.READ_ONLY_DEPLOY)
    ring = replace(ring, resources={"secrets": Entry(target=target.id)})
    mended = entries((1, "other"))
    assert key_lists.held_until_swept(mended, ring, [entries(1)], delivered=True) == mended


@pytest.mark.parametrize("wanted", [[1], [3], [1, (2, "other")], [1, 2, (2, "other")]])
@pytest.mark.parametrize("where", [{"held": [1, 2]}, {"running": [[1, 2]]}])
def test_a_list_without_the_ibm_entry_that_writes_is_refused(wanted, where):
    with pytest.raises(Blocked, match="keyVersion"):
        plan(wanted, **where)


def rotation(from_, to, state="Completed"):
    return Rotation(from_.ref, to.ref, state, NOW, NOW if state == "Completed" else None)


def theirs(from_, to, state):
    references = (KeyReference("Azure", each.fingerprint) for each in (from_, to))
    return Migration(*references, state, "2025-01-01T00:00:00Z")


def states(old, ring):
    projected = status.project(EncryptionStatus(history=old), ring, NOW)
    assert status.project(projected, ring, NOW + timedelta(hours=1)) == projected
    return [(entry.to.fingerprint, entry.state) for entry in projected.history]


def test_history_leaves_out_what_the_api_has_no_words_for():
    nameless = Key("aescbc", "key1", b"\xf1" * 32)
    history = (rotation(ONE, ONE), rotation(nameless, ONE), rotation(PLAINTEXT, nameless))
    assert states((), ring_of(ONE, history=history)) == []


def test_hypershifts_history_is_kept_behind_ours_up_to_the_limit():
    old = tuple(replace(theirs(THREE, ONE, "Completed"), started_time=str(n)) for n in range(5))
    found = states(old, ring_of(TWO, history=(rotation(ONE, TWO),)))
    assert found == [(TWO.fingerprint, "Completed"), *[(ONE.fingerprint, "Completed")] * 4]


def test_an_entry_that_was_open_at_takeover_is_finished_replaced_or_interrupted():
    old = (theirs(ONE, TWO, "WritePromote"),)
    assert states(old, ring_of(TWO, sweep_owed=True)) == [(TWO.fingerprint, "Migrating")]
    assert states(old, ring_of(TWO, swept_at=NOW)) == [(TWO.fingerprint, "Completed")]
    assert states(old, ring_of(ONE)) == [(TWO.fingerprint, "Interrupted")]
    again = ring_of(ONE, TWO, target=TWO.id, history=(rotation(ONE, TWO, "ReadOnlyDeploy"),))
    assert states(old, again) == [(TWO.fingerprint, "ReadOnlyDeploy")]


def test_a_second_sweep_of_an_ibm_list_adds_no_entry():
    one, two = key(ibm(1)), key(ibm(2))
    shown = EncryptionStatus(source_of(one).key)
    for history in ([rotation(two, two)], [rotation(two, two, "Migrating"), rotation(two, two)]):
        shown = status.project(shown, ring_of(two, history=tuple(history), sweep_owed=True), NOW)
        found = [(entry.from_.fingerprint, entry.to.fingerprint) for entry in shown.history]
        assert found == [(one.fingerprint, two.fingerprint)]


def test_an_adopted_key_is_not_called_active_before_a_sweep():
    shown = source_of(ONE).key
    assert status.project(EncryptionStatus(), ring_of(ONE, sweep_owed=True), NOW) == EncryptionStatus(
        None, shown
    )
    assert status.project(EncryptionStatus(), ring_of(ONE, swept_at=NOW), NOW) == EncryptionStatus(shown)


def test_a_status_patch_keeps_other_conditions_whole_and_is_not_repeated():
    other = {"type": "Available", "status": "True", "aFieldFromTheFuture": 1}
    outcome = Status(ring=ring_of(ONE, swept_at=NOW), settled=True)
    patch = merge_patch(model(azure("1"), status={"conditions": [other]}), outcome, NOW)["status"]
    assert [patch["conditions"][0], patch["conditions"][1]["type"]] == [other, CONDITION]
    patch["secretEncryption"].pop("history")
    assert merge_patch(model(azure("1"), status=patch), outcome, NOW + timedelta(hours=1)) is None


def sighting(config, pods):
    """Each pod is its name, then its config, then `!` if it is terminating."""
    return Sighting(config, {pod[0]: Server(pod[0], pod[1], pod.endswith("!")) for pod in pods.split()})


@pytest.mark.parametrize(
    ("before", "after", "culprits"),
    [
        pytest.param(("1", "b1"), ("2", "b1"), "", id="the gate was open"),
        pytest.param(("1", "a0! b1"), ("2", "b1 c2"), "", id="it opened between two looks"),
        pytest.param(("1", "b1"), ("2", "b1! c2"), "", id="the change itself shut it"),
        pytest.param(("1", "a0 b1"), ("3", "c2 d3"), "", id="a whole rollout went unseen"),
        pytest.param(("1", "a0 b1"), ("0", "a0 b1"), "", id="a stuck rollout was taken back"),
        pytest.param(("1", "a0! b1"), ("1", "a0! b1"), "", id="nothing changed"),
        pytest.param(("1", "a0! b1"), ("2", "a0! b1"), "a", id="an old pod was terminating"),
        pytest.param(("1", "a1! b1"), ("2", "a1! b1"), "a", id="a current pod was terminating"),
        pytest.param(("1", "a0"), ("2", "a0"), "a", id="the rollout had not begun"),
        pytest.param(("0", "a0"), ("2", "a0 b1"), "ab", id="two changes came between two looks"),
    ],
)
def test_only_a_pod_that_outlasts_the_change_proves_it_premature(before, after, culprits):
    assert "".join(server.name for server in left_behind(sighting(*before), sighting(*after))) == culprits
