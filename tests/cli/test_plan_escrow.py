"""What `plan` says of escrow, with no cluster."""

import re
from datetime import UTC, datetime

import pytest
from msgspec import structs

from service.api.policy import EscrowSpec
from service.keys import sealing
from service.keys.escrow import Copy
from service.keys.key import Key, Kms
from service.keys.keyring import Owner
from service.kube.errors import ApiError, Details
from service.operations.preflight.controller import Account, find_controllers
from service.operations.preflight.escrow import Rights, check_escrow, to_preview
from service.rotation.facts import Answers
from service.rotation.intent import Intent
from tests.support import forecasts
from tests.support.escrow import OTHER_RECIPIENT, RECIPIENT

NOW, OWNER = datetime(2026, 1, 1, tzinfo=UTC), Owner("EncryptionPolicy", "main")
A, B = (Key("secretbox", name, name.encode() * 32) for name in "ab")
OURS, SSH = (RECIPIENT,), "ssh-ed25519 AAAAC3Nz"
ALL, FEW = Rights("it", ()), Rights("it", ["update escrows"])
VARIABLE = "PLANEKEEPER_ESCROW_RECIPIENT"


def after(key, ring=None, answers=None, **wish):
    return forecasts.ahead(Intent(OWNER, key=key, **wish), ring, NOW, answers=answers).last


@pytest.mark.parametrize(
    ("own", "default", "rights", "expected"),
    [
        (EscrowSpec(), OURS, ALL, "^ok.*the controller's 1 recipient$"),
        (EscrowSpec((RECIPIENT, SSH), "Required"), None, ALL, "^ok.*the policy's 2 recipients$"),
        (EscrowSpec(mode="Disabled"), OURS, FEW, "^ok.*not be escrowed.*Disabled"),
        (EscrowSpec(), (), ALL, "^warning.*not be escrowed: set spec.escrow.recipients"),
        (EscrowSpec(), OURS, FEW, "^warning.*not be escrowed: it may not update escrows"),
        (EscrowSpec(mode="Required"), None, FEW, "^failed.*it may not update escrows"),
        (EscrowSpec(mode="Required"), None, ALL, "^warning.*not known here.*stalls"),
        (EscrowSpec(), OURS, None, "^warning.*rights were not checked"),
    ],
)
def test_it_says_whether_the_keys_will_be_escrowed_and_why_not(own, default, rights, expected):
    assert re.search(expected, " ".join(check_escrow(own, default, after(A), rights)))


def test_it_names_what_the_copy_will_not_hold():
    kms = after(Key("kms", "vault", kms=Kms("unix:///kms")))
    assert check_escrow(EscrowSpec(), OURS, kms, ALL)[1].endswith("only the name is kept")
    older = structs.replace(after(A, resources=("*.*",)), spares_escrow=False)
    assert "until the next rotation" in check_escrow(EscrowSpec(), OURS, older, ALL)[1]


@pytest.mark.parametrize(("default", "refused"), [(OURS, False), (None, False), ((), True)])
def test_required_is_refused_only_if_the_controller_is_known_to_have_no_recipient(default, refused):
    assert bool(sealing.refusal(to_preview(EscrowSpec(mode="Required"), default), None)) is refused


def test_a_revoked_key_is_foreseen_to_leave_the_sealed_copy():
    ring = after(A)
    found = sealing.Found(sealing.wanted(ring, EscrowSpec(OURS), Copy(), prunes=False))
    assert A.id in found.copy.keys
    assert A.id not in after(B, ring, Answers(escrow=found), revoked_keys=frozenset("a")).keys


class Installed:
    """A cluster with a Deployment for each container, whose ServiceAccounts are numbered."""

    def __init__(self, *containers):
        self.pods = [{"serviceAccountName": str(n), "containers": [c]} for n, c in enumerate(containers)]

    async def list(self, *_, **__):
        if not self.pods:
            raise ApiError("list", 403, "forbidden", Details(), 0)
        return [{"metadata": {"namespace": "ops"}, "spec": {"template": {"spec": pod}}} for pod in self.pods]


def run(*args, **more):
    return {"args": ["run", *args], **more}


@pytest.mark.parametrize(
    ("containers", "named", "expected"),
    [
        ([run()], None, ()),
        ([run(f"--escrow-recipient={SSH} jo, ops", "--escrow-recipient", RECIPIENT)], None, (RECIPIENT, SSH)),
        ([run(env=[{"name": VARIABLE, "value": RECIPIENT}])], None, OURS),
        ([run(env=[{"name": VARIABLE, "valueFrom": {}}])], None, None),
        ([run(envFrom=[{"secretRef": {}}])], None, None),
        ([run("--escrow-recipient=$(KEY)")], None, None),
        ([run(f"--escrow-recipient={RECIPIENT}"), run("--namespace=other")], None, OURS),
        ([run(f"--escrow-recipient={RECIPIENT}"), run()], None, None),
        ([run(f"--escrow-recipient={key}") for key in (OTHER_RECIPIENT, RECIPIENT)], "1", OURS),
        ([run(f"--escrow-recipient={RECIPIENT}")], "elsewhere", None),
        ([], "0", None),
    ],
)
async def test_the_controllers_recipients_are_read_from_its_deployment(containers, named, expected):
    found = await find_controllers(Installed(*containers), "tenant", named and Account("ops", named))
    assert found.recipients == expected
