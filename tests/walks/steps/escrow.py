"""What a tenant does to the sealed copy, and what people do about escrow."""

from service.keys import escrow, keyring, keyring_format, unsealing
from tests.oracle import sealed
from tests.walks import tampering
from tests.walks.steps import backups, people
from tests.walks.steps.registry import has_escrow, has_escrow_and_a_workload, step
from tests.walks.world.escrow import IDENTITIES
from tests.walks.world.etcd import CRDS
from tests.walks.world.manifests import POLICY
from tests.walks.world.rest import merged

_COPY, _DEFINITION = (sealed.RESOURCE, sealed.NAME), (CRDS, sealed.RESOURCE)


def _server(plane):
    return next((pod.process for pod in plane.pods if pod.process and pod.process.synced), None)


def _rewrite(plane, key, change):
    """Through an apiserver, as a tenant has no other way."""
    guest, server = plane.guest, _server(plane)
    if server and key in guest.etcd.bodies and server.ready:
        body = change(guest.etcd.bodies[key])
        guest.store(server, *key, server.encrypt(key[0]), body, by_client=True)
        guest.oracle.escrow.tampered(guest.clock.monotonic())


@step(definition=(False, True), sequel="rotate", suits=has_escrow)
def delete_the_copy(world, plane, definition):
    etcd = plane.guest.etcd
    for key in etcd.values.keys() & [_COPY, _DEFINITION][: 1 + definition]:
        etcd.delete(*key)
        plane.guest.oracle.escrow.tampered(world.time)


@step(2, how=tuple(tampering.WAYS), number=range(3), sequel="rotate", suits=has_escrow)
def alter_the_copy(world, plane, how, number):
    _rewrite(plane, _COPY, lambda body: body | {"spec": tampering.altered(body["spec"], how, number)})


@step(0.5, suits=has_escrow)
def stop_serving_the_copy(world, plane):
    _rewrite(plane, _DEFINITION, lambda crd: merged(crd, {"spec": {"versions": [{"served": False}]}}))


@step(2, by=("admission", "admission", "mutation", "rights", ""), sequel="rotate", suits=has_escrow)
def refuse_the_copy(world, plane, by):
    plane.guest.refuses_the_copy = by


@step(
    recipients=(["age1$other"], ["age1$default", "age1$other"], ["age1$default"], None),
    sequel="rotate",
    suits=has_escrow,
)
def change_recipients(world, plane, recipients):
    people.edit(world, plane, "escrow.recipients", recipients)


@step(3, ago=backups.AGO, suits=has_escrow_and_a_workload)
def recover_from_a_snapshot(world, plane, ago):
    """The namespace is lost with every export. A person has a snapshot, identities and manifests."""
    snapshot = plane.backup(ago)
    if plane.kind != "StaticPod" and (keys := keys_from(plane, snapshot, world.clock.now())):
        people.delete_clone(world, plane)
        backups.lose_namespace(world, plane, ago, restored=False)
        backups.restore_etcd(world, plane, ago)
        begin_again(world, plane, keys)


def keys_from(plane, snapshot, now):
    """What `keyring import --snapshot` takes, if the oracle has found that this one keeps the promise."""
    copy = escrow.parse(snapshot.whole_copy)
    # As --kms would say. After a restore, the copy may name a key that the keyring had forgotten by then.
    rings = dict.fromkeys(each.keyring for each in (snapshot, *reversed(plane.backups)) if each.keyring)
    known = [key for ring in rings for key in keyring_format.decode(ring).keys.values()]
    # A tenant may have added keys, or damaged all that there were while nothing needed them.
    held = sealed.keys_in(snapshot.whole_copy, tuple(IDENTITIES.values()))
    intact = {(each.key.name, each.key.secret) for each in held if each.readers or each.key.kind == "kms"}
    ours = {(key.name, key.secret) for key in known if key.id in copy.keys}
    if not (snapshot.keyring and ours & intact):
        return None
    plugins = [key for key in known if key.kms]
    owner = keyring.Owner("HostedControlPlane" if plane.is_hosted else "EncryptionPolicy", POLICY)
    unsealed = unsealing.unseal(copy, list(IDENTITIES.values()), owner, now.replace(microsecond=0), plugins)
    return keyring_format.encode(unsealed.backup)


def begin_again(world, plane, keys):
    plane.backups = []
    people.reinstall(world, plane)
    backups.run_import(world, plane, keys)
    if plane.keyring is None:  # it is this guest's own snapshot, whatever a tenant has written in the copy
        backups.run_import(world, plane, keys, force=True)
    world.back_up(plane, anyway=True)
    people.create_policy(world, plane)
