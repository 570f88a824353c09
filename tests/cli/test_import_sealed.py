"""`keyring import`, `render` and `show` with a snapshot's sealed copies, and `import` for a whole fleet."""

import base64
import gzip
from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from service.api.policy import APPROVE_ANNOTATION
from service.keys import config, exports, keyring_format
from service.keys.keyring import Home, Revoked
from service.kube.resources import ENCRYPTION_POLICIES
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.store import KeyringStore, keyring_name
from tests.cli.running import Cli, report
from tests.cli.test_import_guest import store_of
from tests.rotation.test_unsealing import ACTIVE, OLD, VAULT, names, ring_of, sealed
from tests.support.escrow import OTHER_RECIPIENT, identity_file
from tests.support.rotation import Policy
from tests.support.snapshots import COPY, snapshot_of

SECRET = keyring_name("Deployment", "kube-apiserver")


@pytest.fixture
async def snapshot(namespace, tmp_path):
    """Of an etcd that two guests share, packed."""
    copies = {
        f"/ours/{COPY}": replace(sealed(ring_of(VAULT, ACTIVE)), namespace=namespace),
        f"/theirs/{COPY}": sealed(ring_of(OLD), OTHER_RECIPIENT),
    }
    path = await snapshot_of(
        tmp_path, {at: msgspec.json.encode({"spec": copy}) for at, copy in copies.items()}
    )
    path.write_bytes(gzip.compress(path.read_bytes()))
    return path


async def test_a_snapshot_gives_key_bytes_and_the_policy_or_a_flag_gives_the_plugin(
    cli, policy, snapshot, tmp_path
):
    flags = ("--snapshot", snapshot, "--prefix=/ours", "-i", identity_file(tmp_path))
    refused = await cli("keyring", "import", "main", *flags)
    assert (refused.code, "--kms vault=ENDPOINT" in refused.err) == (1, True)
    assert (await store_of(policy)).ring is None

    rendered = await Cli()("keyring", "render", *flags, "--kms=vault=/run/vault.sock")
    kms, local, _ = config.parse(rendered.out.encode())["secrets"]
    assert (kms.kms.endpoint, local.secret) == ("unix:///run/vault.sock", ACTIVE.secret)

    sidecars = ({"name": "plugin", "image": "ours"},)
    await policy.set(key={"kms": {"name": "vault", "endpoint": "unix:///kms/a.sock", "sidecars": sidecars}})
    assert (await cli("keyring", "import", "main", *flags)).code == 0
    ring = (await store_of(policy)).ring
    assert (names(ring), ring.owner.name, ring.home) == (["vault", "active"], "main", Home(policy.namespace))
    assert ring.keys[VAULT.id].kms.plugin.sidecars == sidecars


async def test_an_import_fails_if_it_leaves_out_the_revoked_key_that_wrote_the_snapshot(
    cli, policy, tmp_path
):
    copy = replace(sealed(ring_of(OLD)), namespace=policy.namespace)
    path = await snapshot_of(tmp_path, {f"/ours/{COPY}": msgspec.json.encode({"spec": copy})})
    revoked = Revoked(OLD.id, OLD.ref, OLD.material, datetime.now(UTC))
    await (await store_of(policy)).write(replace(ring_of(ACTIVE), revoked=(revoked,)))
    command = ("keyring", "import", "main", "--snapshot", path, "-i", identity_file(tmp_path))
    done = await cli(*command)
    assert (done.code, "Left out 1 revoked key" in done.out) == (1, True)
    assert (await cli(*command, "--allow-revoked")).code == 0


async def test_show_lists_keys_without_their_bytes_and_says_which_an_identity_does_not_open(
    snapshot, tmp_path
):
    done = await Cli()("keyring", "show", "--snapshot", snapshot, "-i", identity_file(tmp_path))
    assert [row[:4] for row in done.rows[1:]] == [
        ["/ours/", "kms", "vault", "writes"],
        ["/ours/", "secretbox", "active", "reads"],
        ["/theirs/", "secretbox", "old", "writes"],
    ]
    assert (done.code, done.err.startswith("Error: /theirs/: secretbox key old: it was encrypted")) == (
        1,
        True,
    )

    export = keyring_format.encode(ring_of(ACTIVE, target=OLD)).decode()
    done = await Cli()("keyring", "show", "-f-", "-ojson", stdin=export)
    (listing,) = done.json["keyrings"]
    assert (done.code, listing["name"], listing["guest"]) == (0, "a/theirs", "uid")
    assert {key["name"]: key["state"] for key in listing["keys"]} == {"active": "writes", "old": "target"}
    assert base64.b64encode(ACTIVE.secret).decode()[:16] not in done.out


async def test_a_fleets_export_comes_back_past_those_that_cannot_and_makes_no_clone_at_home(
    sandbox, namespace, policy_crd
):
    def ring(home, guest="uid"):
        return replace(ring_of(ACTIVE), home=Home(f"{namespace}-{home}"), guest=guest)

    def store(name):
        return KeyringStore.read(
            Reader(sandbox.client, f"{namespace}-{name}"), "Deployment", "kube-apiserver"
        )

    for name in ("lost", "clone", "other", "damaged"):
        await sandbox.create_namespace(f"{namespace}-{name}")
    await (await store("clone")).write(ring("lost"))
    await (await store("other")).write(replace(ring_of(OLD), guest="another"))
    contents = {name: keyring_format.encode(ring(name)) for name in ("absent", "other", "lost")}
    contents |= {"damaged": b"{}", "clone": keyring_format.encode(ring("lost"))}
    members = [
        exports.Member(f"{namespace}-{n}", SECRET, "main", msgspec.Raw(c)) for n, c in contents.items()
    ]
    members.append(exports.Member(f"{namespace}-lost", "tls", "main", msgspec.Raw(contents["lost"])))

    fleet = b"".join(exports.encode_fleet(members)).decode()
    done = await Cli(sandbox.kubeconfig)("keyring", "import", "-A", "-f-", stdin=fleet)
    failed = {line.split()[1].removeprefix(f"{namespace}-").split("/")[0] for line in done.err.splitlines()}
    assert (done.code, failed) == (3, {"absent", "other", "damaged", "lost"}), done.err
    assert done.out.endswith("Restored 2 of 6 keyrings.\n")
    lost = (await store("lost")).ring
    assert (lost.active, lost.home) == (ACTIVE.id, Home(f"{namespace}-lost"))
    assert (await store("clone")).ring.home == Home(f"{namespace}-lost")
    assert ACTIVE.id not in (await store("other")).ring.keys


async def test_a_fleet_takes_over_only_the_guests_that_nothing_else_owns_or_serves(
    sandbox, namespace, policy_crd
):
    cases = {
        "rebuilt": ["GuestClaimed"],
        "restored": ["KeyringMoved", "GuestClaimed"],
        "clone": ["KeyringMoved"],
        "original": [],
        "wrong": ["WrongCluster", "KeyringMoved"],
        "served": ["GuestClaimed", "GhostAPIServer"],
        "held": ["AwaitingApproval"],
    }
    for name, reasons in cases.items():
        policy = Policy(sandbox.client, f"{namespace}-{name}")
        await sandbox.create_namespace(policy.namespace)
        await policy.create()
        labels = {"metadata": {"labels": {"fleet": namespace if reasons else "another"}}}
        await sandbox.client.patch(ENCRYPTION_POLICIES, policy.namespace, "main", labels)
        guest = f"{namespace}-{'original' if name == 'clone' else name}"
        await (await store_of(policy)).write(replace(ring_of(ACTIVE), guest=guest))
        await report(
            policy, "Stalled", blockers=[{"reason": r, "message": r, "approval": name} for r in reasons]
        )

    done = await Cli(sandbox.kubeconfig)("approve", "-A", f"-lfleet={namespace}", "--take-over", stdin="y\n")
    listed = await sandbox.client.list(ENCRYPTION_POLICIES, labels=f"fleet={namespace}")
    given = {each["metadata"].get("annotations", {}).get(APPROVE_ANNOTATION) for each in listed}
    assert (done.code, given) == (4, {None, "rebuilt", "restored"})
    assert f"Secret {namespace}-original/{SECRET} is a keyring of the same guest" in done.err
