"""The canary's sections of a config, and what is read from an apiserver's answers."""

import pytest

from service.api.meta import FieldManager, ManagedMetadata
from service.keys import config, keyring
from service.keys.canary import Proof
from service.keys.revision import for_reload
from service.workloads import attestation
from tests.rotation.simulation import GENERATED, Simulation, assert_an_apiserver_accepts, kms


@pytest.mark.parametrize("resources", [("secrets",), ("*.*",), ("secrets", "*.example.com")])
def test_the_canarys_sections_are_valid_beside_any_resources_and_are_never_adopted(resources):
    ring = Simulation().want(kms("a"), resources=resources).decide(canary=True).ring
    content = for_reload(keyring.replace(ring, names_serial=True)).config
    assert_an_apiserver_accepts(content)
    assert b"a~canary" in content
    assert b"serial-1-" in content
    assert config.parse(content).keys() == set(resources)


def test_a_rotation_between_local_keys_has_the_same_configs_with_the_canary():
    with_it, without = Simulation().want(GENERATED), Simulation().want(GENERATED)
    for _ in range(5):
        assert with_it.step(canary=True).revision == without.step().revision


def test_a_rotation_that_began_without_the_canary_gets_its_trial_before_the_promotion():
    simulation = Simulation().want(kms("a"))
    simulation.step()
    assert simulation.step(canary=True).ring.trial
    assert simulation.step(canary=True).wants_proof
    ring = simulation.step(canary=True, proof=Proof()).ring
    assert (ring.phase, ring.trial) == ("WritePromote", None)


def counter(prefix, count):
    labels = f'status="OK",transformation_type="to_storage",transformer_prefix="{prefix}:"'
    return f"{attestation.TRANSFORMED}{{{labels}}} {count}".encode()


def test_only_the_one_counter_that_rose_names_a_pods_config():
    old, new = "serial-1-0000aaaa", "serial-2-0000bbbb"
    assert attestation.serial_used([counter(old, 9)], [counter(old, 9), counter(new, 1)]) == new
    assert attestation.serial_used([counter(old, 9)], [counter(old, 9)]) == ""
    assert attestation.serial_used([counter(old, 9)], [counter(old, 10), counter(new, 1)]) == ""


def test_a_failed_health_check_gives_each_plugins_own_words_and_nothing_that_changes():
    reply = (
        "internal server error: [kms-provider-0: kmsv2 Provider a is not healthy, error: failed to rotate "
        'DEK uid="1", errGen=failed to encrypt DEK, error: rpc error: code = PermissionDenied desc = no, '
        'statusKeyIDHash="x", kms-provider-1: failed to perform status section of the healthz check for KMS '
        "Provider b, error: gone]"
    )
    failures = attestation.kms_failures(reply)
    assert (failures["a"], failures["b"][-4:]) == ("code = PermissionDenied desc = no", "gone")


def test_a_manager_that_wrote_before_our_delivery_is_not_blamed_for_its_revert():
    fields = (FieldManager("helm", "1"), FieldManager("planekeeper", "2"))
    assert "helm" not in ManagedMetadata("kas", managed_fields=fields).last_writer("planekeeper")
    later = ManagedMetadata("kas", managed_fields=(*fields, FieldManager("argocd", "3")))
    assert later.last_writer("planekeeper") == "argocd"
