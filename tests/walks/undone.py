"""Mends of past faults, each undone by replacing a function. They measure what the walks can find."""

from msgspec.structs import replace

from service.census import coverage, datastore, witness
from service.guest import reading
from service.keys import plugins, recovery, sealing
from service.rotation import adoption, checks, machine, ownership, trials
from service.watchers import pods
from service.workloads import copies, reload, template

MENDS = {}


def undoes(function):
    MENDS[function.__name__] = function
    return function


def _suspects_only_if(patch, applies):
    suspects = checks.suspects
    patch.setattr(checks, "suspects", lambda seen: suspects(seen) if applies(seen) else None)


@undoes
def the_counts_are_read(patch):
    patch.setattr(witness.Witnessed, "since", lambda self, ring: set())
    _suspects_only_if(patch, lambda seen: seen.stuck)


@undoes
def unready_pods_are_asked_in_any_phase(patch):
    _suspects_only_if(patch, lambda seen: seen.at_rest)


@undoes
def a_list_that_fails_does_not_pass(patch):
    listed = reading._list

    async def lenient(server, resource):
        result = await listed(server, resource)
        return result if "unable to transform" in result.unreadable else witness.Reading()

    patch.setattr(reading, "_list", lenient)


@undoes
def a_verdict_is_withdrawn(patch):
    check = checks.after_answers
    patch.setattr(checks, "after_answers", lambda seen: check(seen) if seen.at_rest else seen.memory)
    patch.setattr(checks, "withdrawn", lambda seen, memory, ring: memory)


@undoes
def new_kms_settings_are_tried(patch):
    patch.setattr(plugins, "redirected", lambda ring, wish: None)


@undoes
def a_new_key_id_is_tried(patch):
    patch.setattr(plugins, "untried", lambda *_, **__: False)


@undoes
def a_retired_kms_key_stays_retired(patch):
    patch.setattr(adoption, "_dormant", lambda ring, found: set())


@undoes
def a_refused_config_is_taken_back(patch):
    patch.setattr(
        machine, "RULES", [rule for rule in machine.RULES if rule is not trials.take_back_refused_plugins]
    )


@undoes
def equal_key_ids_are_compared(patch):
    patch.setattr(plugins, "is_telling", bool)
    patch.setattr(plugins, "shared_key_id", lambda ring, key_ids: "")


@undoes
def a_guest_has_one_owner(patch):
    judge = ownership.judge

    def unowned(ring, found, *rest, **options):
        return judge(
            ring,
            ownership.Whereabouts(found.home, found.guest, ownership.Claim(), found.tied),
            *rest,
            **options,
        )

    patch.setattr(ownership, "_has_moved", lambda home, now: False)
    patch.setattr(ownership, "judge", lambda *given, **options: _without_a_claim(unowned(*given, **options)))


def _without_a_claim(standing):
    return ownership.Standing(standing.guest, standing.home, standing.doubts, None, standing.unread)


@undoes
def a_keyring_knows_its_guest(patch):
    judge = ownership.judge

    def trusting(*given, **options):
        standing = judge(*given, **options)
        wrong = any(each.reason.value == "WrongCluster" for each in standing.doubts)
        return ownership.Standing(standing.guest, standing.home) if wrong else standing

    patch.setattr(ownership, "judge", trusting)


@undoes
def a_foreign_export_is_refused(patch):
    patch.setattr(recovery, "why_foreign", lambda *_: None)


@undoes
def what_is_not_served_is_not_swept(patch):
    patch.setattr(coverage, "required", lambda ring, mark: {})


@undoes
def the_census_checks_key_ids(patch):
    patch.setattr(datastore.Check, "under", lambda self, key_ids: self)


@undoes
def no_vanished_pod_is_forgotten(patch):
    record = pods.PodTracker._record

    def bounded(self, namespace, departure):
        record(self, namespace, departure)
        del self._endings[namespace].vanished[: 1 - pods._REMEMBER_COUNT]

    patch.setattr(pods.PodTracker, "_record", bounded)


@undoes
def a_revoked_key_leaves_every_copy(patch):
    patch.setattr(copies, "leaving", lambda ring: [])
    patch.setattr(reload.Reload, "clean_up", lambda self: [])
    patch.setattr(copies, "with_forgotten_keys", lambda *_: ())


@undoes
def sidecars_outlive_their_apiserver(patch):
    placed = template._placed
    patch.setattr(template, "_placed", lambda sidecar, native: placed(sidecar, False))


@undoes
def a_key_is_sealed_before_it_writes(patch):
    patch.setattr(sealing, "before_promotion", lambda *_: None)


@undoes
def the_copy_is_pruned_only_after_a_check(patch):
    wanted = sealing.wanted
    patch.setattr(sealing, "wanted", lambda *given, prunes: wanted(*given, prunes=True))


@undoes
def the_copy_keeps_what_the_keyring_lacks(patch):
    wanted = sealing.wanted

    def overwriting(ring, spec, found, *, prunes):
        known = {id_: each for id_, each in found.keys.items() if id_ in ring.keys}
        return wanted(ring, spec, found if known == found.keys else replace(found, keys=known), prunes=prunes)

    patch.setattr(sealing, "wanted", overwriting)
