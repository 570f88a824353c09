"""Which of the things that a policy's status says are not so."""

import base64

from tests.oracle import configs, values

_OWN_GROUP = ".canary.planekeeper.io"


def is_data(value):
    """The controller's test objects hold nothing, and a failed trial leaves one unreadable by design."""
    return not value.resource.endswith(_OWN_GROUP)


def is_true(policy, condition):
    conditions = (policy or {}).get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == (condition, "True") for each in conditions)


def untrue(seen, unreadable, secrets):
    """Yields each claim with why. `secrets` has, by name, the bytes of every local key that a config had."""
    status = (seen.policy or {}).get("status", {})
    strays = {
        each["resource"]: why for each in status.get("resources", ()) if (why := _stray(seen, status, each))
    }
    for condition in ("Ready", "Verified"):
        if is_true(seen.policy, condition) and (why := unreadable or next(iter(strays.values()), None)):
            yield condition, why
    for each in status.get("resources", ()):
        if each["swept"] and each["resource"] in strays:
            yield f"swept for {each['resource']}", strays[each["resource"]]
    for key in status.get("revokedKeys", ()):
        if why := next(_traces(seen, key, secrets.get(key["name"], ())), None):
            yield f"revokedKeys for {key['name']}", why


def _stray(seen, status, entry):
    """A value that this entry of `status.resources` speaks for, and that is not under its key."""
    patterns, key = [each["resource"] for each in status["resources"]], entry["key"]
    for value in filter(is_data, seen.etcd):
        covering = (pattern for pattern in patterns if configs.covers(pattern, value.resource))
        if min(covering, key=lambda pattern: pattern.count("*"), default=None) != entry["resource"]:
            continue
        if not _is_under(value, key):
            return f"{value} is not under {key.get('name', 'plaintext')}"
        name, key_id = values.label(value.data).partition(":")[2], values.key_id(value.data)
        current = {server.key_ids.get(name, key_id) for server in seen.servers}
        if current and key_id not in current:
            return f"{value} has the key_id {key_id}, which no apiserver writes with"
    return None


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
