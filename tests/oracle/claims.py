"""Which of the things that a policy's status says are not so."""

import base64
import functools

from tests.oracle import configs, values
from tests.oracle.violation import Violation

_PROVIDERS = {"kms": "kms", "plaintext": "identity"}


def is_true(policy, condition):
    conditions = (policy or {}).get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == (condition, "True") for each in conditions)


def is_overlooked(policy, resource):
    """It takes attestation and the canary to notice a resource that only a lost keyring knew of."""
    spec, status = ((policy or {}).get(part, {}) for part in ("spec", "status"))
    known = (*spec.get("resources", ["secrets"]), *(each["resource"] for each in status.get("resources", ())))
    is_off = "Disabled" in (spec.get("apiServer", {}).get(each) for each in ("attestation", "canary"))
    return is_off and not any(configs.covers(pattern, resource) for pattern in known)


def check_the_key(asked, status):
    """Of a status that says Ready for the present spec. It has no time in which to withdraw that."""
    ((source, settings),), active = asked.items(), status["activeKey"]
    wanted = _PROVIDERS.get(source) or settings.get("cipher", "secretbox")
    if active["provider"] != wanted or (source == "kms" and active["name"] != settings["name"]):
        raise Violation("true Ready", f"it is Ready under {active}, and the spec asks for {asked}")


def untrue(seen, unreadable, secrets):
    """Yields each claim with why. `secrets` has, by name, the bytes of every local key that a config had."""
    status = (seen.policy or {}).get("status", {})
    conditions = [each for each in ("Ready", "Verified") if is_true(seen.policy, each)]
    for condition in conditions if unreadable else ():
        yield condition, unreadable
    entries = {each["resource"]: each for each in status.get("resources", ())}
    # Ready makes an exception of what the census has named, and no sweep can reach.
    exceptions = [note for note in status.get("datastore", {}).get("notes", ()) if "no sweep reaches" in note]
    for value in seen.data:
        if not (entry := entries.get(_speaking_for(tuple(entries), value.resource))):
            continue
        claims = [*conditions, *[f"swept for {entry['resource']}"] * entry["swept"]]
        if not entry["swept"] and any(f" of {value.resource} " in note for note in exceptions):
            continue
        if claims and not _is_under(value, entry["key"]):
            yield from ((claim, f"{value} is not under {entry['key'].get('name')}") for claim in claims)
        elif claims and _has_an_old_key_id(value, seen.servers):
            # Only Verified speaks of key_ids. The others name a key, and follow once a sweep can begin.
            why = f"{value} has a key_id that no apiserver writes with"
            yield from ((claim, why) for claim in claims if claim == "Verified" or not seen.hindered)
    for key in status.get("revokedKeys", ()):
        if why := next(_traces(seen, key, secrets.get(key["name"], ())), None):
            yield f"revokedKeys for {key['name']}", why


@functools.lru_cache(maxsize=1024)
def _speaking_for(patterns, resource):
    covering = (pattern for pattern in patterns if configs.covers(pattern, resource))
    return min(covering, key=lambda pattern: pattern.count("*"), default=None)


def _has_an_old_key_id(value, servers):
    if (key_id := values.key_id(value.data)) is None:
        return False
    name = values.label(value.data).partition(":")[2]
    return bool(servers) and all(server.key_ids.get(name, key_id) != key_id for server in servers)


def _is_under(value, key):
    if key["provider"] == "kms":  # under any alias, such as `name~2`
        return values.label(value.data).partition("~")[0] == f"kms:{key['name']}"
    return values.is_under(value.data, key["provider"], key.get("name", ""))


def _traces(seen, key, secrets):
    for server in seen.servers:
        for provider in configs.every_provider(server.config):
            if provider.name.partition("~")[0] == key["name"] or provider.secret in secrets:
                yield f"{server.name} has loaded it"
    for name, content in seen.copies.items():
        if any(base64.b64encode(secret) in content for secret in secrets):
            yield f"Secret {name} holds its bytes"
