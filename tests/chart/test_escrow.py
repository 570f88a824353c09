"""The chart does not install without a choice about escrow."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from service.cli import run
from service.guest import escrow
from tests.support.controller import render
from tests.support.escrow import IDENTITY, OTHER_RECIPIENT, RECIPIENT

ED25519 = ed25519.Ed25519PrivateKey.generate()


def public(key):
    forms = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    return key.public_key().public_bytes(*forms).decode()


def private(key):
    forms = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    return key.private_bytes(*forms).decode()


async def recipients(escrow, **values):
    objects = await render({"escrow": escrow, "crds": {"install": False}, **values})
    (pod,) = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    return list(run.command.make_context("run", pod["containers"][0]["args"][1:]).params["escrow_recipient"])


@pytest.mark.parametrize(
    ("given", "controller"),
    [({}, "encryptionpolicy"), (None, "hostedcontrolplane"), ({"enabled": None}, "encryptionpolicy")],
)
async def test_a_controller_that_rotates_needs_a_recipient_or_the_word_to_go_without(given, controller):
    with pytest.raises(ValueError, match=r"keyring keygen.*escrow\.recipients=.*escrow\.enabled=false"):
        await recipients(given, controllers=[controller])


async def test_no_recipient_is_passed_if_escrow_is_off_or_nothing_rotates():
    assert await recipients({"enabled": False, "recipients": [RECIPIENT]}) == []
    assert await recipients({}, controllers=["encryptionpolicyset", "kubevirt"]) == []


async def test_keys_reach_the_controller_as_their_files_hold_them_but_for_comments():
    ssh = [public(ED25519), public(rsa.generate_private_key(65537, 2048))]
    given = [f"{RECIPIENT}\n", f'{ssh[0]} Jo "ops", $(HOME): #1\r\n', ssh[1], RECIPIENT]
    assert await recipients({"recipients": given}) == [RECIPIENT, *ssh]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"recipients": [RECIPIENT, str(IDENTITY)]}, r"recipients\[1\] is a private key"),
        ({"recipients": [private(ED25519)], "enabled": False}, r"recipients\[0\] is a private key"),
        ({"recipients": str(IDENTITY)}, "escrow/recipients"),
        ({"recipients": [str(IDENTITY)[16:]]}, "not one public key"),
        ({"recipients": [RECIPIENT[:-1]]}, "not one public key"),
        ({"recipients": [f"{public(ED25519)} jo\n{OTHER_RECIPIENT}"]}, "not one public key"),
    ],
    ids=["age", "ssh", "no list", "part of a private key", "cut off", "two in one"],
)
async def test_what_is_no_public_key_is_refused_and_not_repeated(given, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        await recipients(given)
    for secret in (str(IDENTITY)[20:40], "b3BlbnNzaC1rZXktdjE"):  # the start of every OpenSSH private key
        assert secret not in str(refusal.value)


async def test_with_static_pods_the_controller_may_write_the_sealed_copy():
    objects = await render({"staticPods": {"enabled": True}})
    rules = [rule for each in objects if each["kind"] == "ClusterRole" for rule in each["rules"]]
    for verb, resource, _ in escrow.RIGHTS:
        assert any(
            resource.group in rule.get("apiGroups", ())
            and {resource.plural, "*"} & set(rule["resources"])
            and verb in rule["verbs"]
            for rule in rules
        ), (verb, resource)
