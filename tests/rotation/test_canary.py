"""What is read from an apiserver's answers."""

from service.api.meta import FieldManager, ManagedMetadata
from service.workloads import attestation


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
