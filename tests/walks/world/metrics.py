"""An apiserver's /metrics, as far as they tell of encryption."""

import hashlib
from collections import Counter

_CONFIG = "apiserver_encryption_config_controller"
_KEY_ID = "apiserver_envelope_encryption_key_id_hash"
_TRANSFORMED = "apiserver_storage_transformation_operations_total"


def lease_name(hostname):
    return f"apiserver-{hostname}"


def render(server):
    return "".join(_line(*series) for series in _series(server)).encode()


def _line(name, labels, value):
    pairs = ",".join(f'{label}="{text}"' for label, text in labels.items())
    return f"{name}{{{pairs}}} {value}\n"


def _series(server):
    recent = server.guest.version >= (1, 34)
    yield "apiserver_request_total", {}, 1
    for status, time in server.reload_outcomes.items():
        yield f"{_CONFIG}_automatic_reload_last_timestamp_seconds", {"status": status}, time
    if server.config and recent:
        labels = {
            "apiserver_id_hash": _hash(lease_name(server.hostname).encode()),
            "hash": _hash(server.guest.on_disk.get(server.config, server.config)),
        }
        yield f"{_CONFIG}_last_config_info", labels, 1
    for (name, key_id), time in server.written_with.items():
        yield (
            f"{_KEY_ID}_last_timestamp_seconds",
            _of_key_id(name, key_id, transformation_type="to_storage"),
            time,
        )
    for (name, key_id), time in server.reported.items():
        yield f"{_KEY_ID}_status_last_timestamp_seconds", _of_key_id(name, key_id), time

    by_key_id, by_key = Counter(), Counter()
    for (kind, name, resource, key_id), count in server.reads.items():
        by_key[_prefix(kind, name), resource if recent else ""] += count
        if key_id:
            by_key_id[name, key_id] += count
    for (name, key_id), count in by_key_id.items():
        yield f"{_KEY_ID}_total", _of_key_id(name, key_id, transformation_type="from_storage"), count
    for (prefix, resource), count in by_key.items():
        yield (
            _TRANSFORMED,
            _of_key("from_storage", prefix) | ({"resource": resource} if recent else {}),
            count,
        )
    if server.failures:
        yield _TRANSFORMED, _of_key("from_storage", "unknown", "unknown-non-grpc"), server.failures
    for key, count in server.writes.items():
        yield _TRANSFORMED, _of_key("to_storage", _prefix(*key)), count


def _of_key_id(name, key_id, **more):
    return {"key_id_hash": _hash(key_id.encode()), "provider_name": name, **more}


def _of_key(direction, prefix, status="OK"):
    return {"status": status, "transformation_type": direction, "transformer_prefix": prefix}


def _prefix(kind, name):
    return {"identity": "identity", "kms": f"k8s:enc:kms:v2:{name}:"}.get(kind, f"{name}:")


def _hash(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
