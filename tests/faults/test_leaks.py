"""Every key, token and value is a canary here, and servers quote them back whenever they can."""

import base64
import json
import secrets

import pytest
import yaml

from service.keys.keyring import Phase
from service.kube.resources import ENCRYPTION_POLICIES, EVENTS, SECRETS
from service.runtime.logs import describe_exception
from tests.faults.misbehaviour import raw
from tests.faults.rig import Moment, Rig
from tests.support import eventually
from tests.support.proxy import reply
from tests.support.rotation import GENERATED
from tests.sweep.helpers import webhook


def spellings(canary):
    """Base64 is taken at each alignment, and again on top, as a key is in a config that is in a Secret."""

    def in_base64(data):
        return {base64.b64encode(data[skip:])[:24] for skip in range(3)}

    once = in_base64(canary)
    plain = {canary[:24], repr(canary)[2:26].encode(), canary[:12].hex().encode()}
    return (
        plain | {canary[:12].hex().upper().encode()} | once | {twice for o in once for twice in in_base64(o)}
    )


def leaks(canaries, places):
    return [
        (name, place)
        for name, canary in canaries.items()
        for place, text in places.items()
        if any(spelling in text for spelling in spellings(canary))
    ]


@pytest.mark.parametrize("offset", range(3))
def test_the_search_finds_a_canary_however_it_is_wrapped(offset):
    canary, padding = secrets.token_bytes(32), b"x" * offset
    once = base64.b64encode(padding + canary)
    forms = [canary, repr(canary).encode(), canary.hex().encode(), once, base64.b64encode(padding + once)]
    assert len(leaks({"it": canary}, dict(enumerate(forms)))) == len(forms)


def test_a_traceback_shows_neither_a_foreign_message_nor_its_cause_nor_locals():
    canary = secrets.token_hex(16)
    with pytest.raises(ExceptionGroup) as raised:
        raise ExceptionGroup(canary, [KeyError(canary)]) from ValueError(canary)
    assert describe_exception(raised.value) == "KeyError"


def quoting(status):
    async def fault(proxy, request):
        quote = f"{request.headers.get('Authorization')} {await request.text()}"
        return await reply(status, {"kind": "Status", "code": status, "message": quote})(proxy, request)

    return fault


def quoting_in_a_broken_header(request):
    return f"HTTP/1.1 200 OK\r\n{request.headers.get('Authorization')}\r\n\r\n".encode()


async def test_no_canary_reaches_a_log_an_event_a_status_a_metric_or_a_temp_file(
    sandbox, policy_crd, namespace, tmp_path
):
    untouched = tmp_path.stat().st_mtime_ns
    async with Rig.start(sandbox, namespace, GENERATED, env={"TMPDIR": str(tmp_path)}) as rig:
        plane, policy, scrapes = rig.plane, rig.policy, []
        token, user_key, value = secrets.token_hex(24), secrets.token_bytes(32), secrets.token_bytes(48)
        kubeconfig = yaml.safe_load(rig.guest.kubeconfig.read_bytes())
        user = kubeconfig["users"][0]["user"]
        user["token"] = token
        pem = base64.b64decode(user["client-key-data"])
        canaries = {"token": token.encode(), "user's key": user_key, "value": value}
        canaries["client key"] = pem.splitlines()[1][-16:] + b"\n" + pem.splitlines()[2]
        canaries["a line of the client key"] = pem.splitlines()[2]
        canaries["our own token"] = rig.management.requests[0].headers["Authorization"][-40:].encode()
        await rig.guest.client.create(SECRETS, "default", {"metadata": {"name": "a"}, "data": {"a": value}})

        async def blocked(reason, naming=""):
            await policy.blocked(reason, naming)
            scrapes.append((await rig.controller.metrics()).text)

        # Input that a parser would quote.
        await plane.put_secret("admin-kubeconfig", kubeconfig=f"users: [{{token: *{token}".encode())
        await blocked("InvalidKubeconfig")
        await plane.put_secret("admin-kubeconfig", kubeconfig=json.dumps(kubeconfig).encode())
        await plane.put_secret("my-key", key=base64.b64encode(user_key))
        await policy.set(key={"secretRef": {"name": "my-key"}})
        await blocked("InvalidKey")

        # Servers that quote what they were sent.
        rules = [rig.management.inject(quoting(422), method="PATCH", path="/secrets/")]
        rules.append(rig.management.inject(raw(quoting_in_a_broken_header), method="PATCH", path="/secrets/"))
        rig.stop_at([(Phase.READ_ONLY_DEPLOY, Moment.ATTESTING), (Phase.MIGRATING, Moment.SWEEPING)])
        await plane.put_secret("my-key", key=user_key)
        await rig.stopped()
        rules.append(rig.pods.inject(quoting(401), path="/metrics"))
        rules.append(rig.pods.inject(raw(quoting_in_a_broken_header), path="/leases"))
        rig.resume()
        await rig.stopped()
        await rig.guest.client.patch(SECRETS, "default", "secret-9", {"data": {"copy": value}})

        async def review(secret):
            refusal = {"allowed": False, "status": {"message": json.dumps(secret)}}
            return refusal | {"warnings": [json.dumps(secret["data"])]} if "copy" in secret["data"] else {}

        async with webhook(rig.guest.client, rig.guest.authority, "default", review):
            rules.append(rig.pods.inject(quoting(403), method="PATCH"))
            rig.resume()
            await blocked("SweepBlocked", "denied the request")
        await policy.ready(completed=2)
        assert all(rule.hits for rule in rules)

        keys = {key.secret for key in (await plane.keyring()).keys.values() if key.secret}
        assert len(keys) == 2
        canaries |= {f"key {number}": key for number, key in enumerate(keys)}

        async def events():
            found = await sandbox.client.list(EVENTS, namespace)
            return found if "SweepBlocked" in {event["reason"] for event in found} else None

        await eventually(events)
        sent = [seen for seen in rig.management.writes() if "/secrets" not in seen.path]
        places = {
            "log": rig.controller.process.log.read_bytes(),
            "metrics": "".join([*scrapes, (await rig.controller.metrics()).text]).encode(),
            "every status, Event and template that it wrote": b"".join(seen.body for seen in sent),
            "paths": str([(seen.path, seen.query) for seen in rig.management.requests]).encode(),
            "policy": str(await sandbox.client.get(ENCRYPTION_POLICIES, namespace, "main")).encode(),
        }
        assert b"denied the request" in places["log"]
        assert leaks(canaries, places) == []
        # A file that was made and removed again would have moved the folder's time.
        assert (list(tmp_path.iterdir()), tmp_path.stat().st_mtime_ns) == ([], untouched)
