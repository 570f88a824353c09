"""A set's template, laid over one tenant's policy.

The set owns the fields that its template has. The tenant owns the rest, and shares four: the trigger, the
pause, and the keys that are kept or revoked.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from service.api.meta import Json, Model, Object
from service.api.policy import NOW_ANNOTATION
from service.api.policyset import APPLIED_ANNOTATION, SET_LABEL, EncryptionPolicySet
from service.fleet.tenants import Tenant

_VARIABLE = re.compile(r"\$(\$?)\((NAME|NAMESPACE)(?:#([a-z0-9.-]+))?\)")
_GROUPS = ("apiServer", "rotation")  # owned field by field. Any other is owned whole, as `key` must be
_TRIGGER, _PAUSED, _KEPT, _REVOKED = _SHARED = ("rotation.trigger", "paused", "keepKeys", "revokedKeys")
_HOLDS, _NEW_KEY = "rotation.holdBefore", "ReadOnlyDeploy"
_TRIGGERS_KEPT = 16


class Applied(Model, frozen=True):
    """What a set last wrote into a policy. It is stored there, in the same write."""

    revision: str = ""
    fallback: str = ""  # the earlier revision under which it was last Ready
    fields: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # those of keepKeys that were not there before
    triggers: tuple[str, ...] = ()  # hashes of the template's, which it has had or is too young to need
    pause: Literal["", "set", "tenant"] = ""  # while the template is paused: who paused the policy
    repair: str = ""  # the revision that it has had ahead of its wave, and not in full: see `Template.repair`
    held: bool = False  # until that wave, by a hold that the template does not have
    new: bool = False  # it was made for a new workload, and has yet to be Ready

    @staticmethod
    def of(policy: Object | None) -> "Applied":
        try:
            text = policy.metadata.annotations.get(APPLIED_ANNOTATION, "") if policy else ""
            return msgspec.json.decode(text, type=Applied)
        except (msgspec.DecodeError, RecursionError):
            return Applied()  # then nothing is taken to be ours, and nothing is removed


@dataclass(frozen=True, slots=True)
class Write:
    tenant: Tenant
    spec: Json
    labels: dict[str, str]
    annotations: dict[str, str]


class Template:
    def __init__(self, owner: EncryptionPolicySet, shard_labels: Iterable[str] = ()) -> None:
        """The set's own values of `shard_labels` are passed on, so that its policies are in its shard."""
        template, own = owner.spec.template, owner.metadata.labels
        labels = {name: own[name] for name in shard_labels if name in own} | template.metadata.labels
        fields = _flat(template.spec)
        self._name = owner.name
        self._text = msgspec.json.encode([fields, labels], order="sorted").decode()
        self.revision = _hash(self._text)
        trigger = fields.get(_TRIGGER, "")
        self._trigger = trigger and _hash(trigger)
        self._now = owner.metadata.annotations.get(NOW_ANNOTATION) == trigger
        self._revokes = bool(fields.get(_REVOKED))
        self.triggers = self._with_trigger(owner.status.triggers)

    def edited(self, tenant: Tenant) -> list[str]:
        """The fields in which the tenant's policy is not as the template says."""
        assert tenant.policy
        (wanted, _), fields = self._rendered(tenant), _flat(tenant.policy.spec)
        wanted = _held(wanted) if Applied.of(tenant.policy).repair else wanted
        differing = [name for name in wanted if name not in _SHARED and wanted[name] != fields.get(name)]
        revoked = fields.get(_REVOKED, [])
        for name, there in ((_REVOKED, revoked), (_KEPT, [*fields.get(_KEPT, []), *revoked])):
            if name in wanted and any(key not in there for key in wanted[name]):
                differing.append(name)
        return differing

    def write(self, tenant: Tenant, *, ready: bool) -> Write:
        """`ready` is whether the policy is so now."""
        return self._write(tenant, ready=ready)

    def repair(self, tenant: Tenant) -> Write:
        """A policy that puts a keyring's keys in place, and begins with no other until its wave comes."""
        return self._write(tenant, repair=True)

    def welcome(self, tenant: Tenant) -> Write:
        """For a new workload. If its pods run already, their first encryption waits for no window."""
        return self._write(tenant, new=True)

    def _write(
        self, tenant: Tenant, *, ready: bool = False, repair: bool = False, new: bool = False
    ) -> Write:
        policy, last = tenant.policy, Applied.of(tenant.policy)
        wanted, our_labels = self._rendered(tenant)
        held = repair and _NEW_KEY not in wanted.get(_HOLDS, [])
        wanted = _held(wanted) if repair else wanted
        ours = {name: value for name, value in wanted.items() if name not in _SHARED}
        fields = _without(_flat(policy.spec), set(last.fields) - {*_SHARED, "key"}) if policy else {}
        fields |= ours | {"apiServer.kind": tenant.kind, "apiServer.name": tenant.key.name}
        annotations = dict(policy.metadata.annotations) if policy else {}

        # To a policy, any change of its trigger is a rotation: going back to an old one too. One that it
        # may have missed it does get, however long ago the waves ended.
        if self._trigger and not repair and self._trigger not in last.triggers:
            fields[_TRIGGER] = wanted[_TRIGGER]
            annotations |= {NOW_ANNOTATION: wanted[_TRIGGER]} if self._now and policy else {}
        if new:
            annotations[NOW_ANNOTATION] = fields.get(_TRIGGER, "")

        pause = last.pause
        if wanted.get(_PAUSED) and not pause:
            pause, fields[_PAUSED] = "tenant" if fields.get(_PAUSED) else "set", True
        elif pause and not wanted.get(_PAUSED):
            fields[_PAUSED] = pause == "tenant" and fields.get(_PAUSED, False)
            pause = ""

        revoked = list(dict.fromkeys([*fields.get(_REVOKED, []), *wanted.get(_REVOKED, [])]))
        theirs = [key for key in fields.get(_KEPT, []) if key not in (*last.kept, *revoked)]
        kept = [key for key in dict.fromkeys(wanted.get(_KEPT, [])) if key not in (*theirs, *revoked)]
        lists = {_REVOKED: revoked, _KEPT: theirs + kept}
        fields = _without(fields, lists) | {name: keys for name, keys in lists.items() if keys}

        applied = Applied(
            "" if repair else self.revision,
            last.revision
            if last.revision != self.revision and (ready or not last.fallback)
            else last.fallback,
            tuple(ours),
            tuple(our_labels),
            tuple(kept),
            () if repair else self._with_trigger(last.triggers) if last.revision else self.triggers,
            pause,
            self.revision if repair else "",
            held,
            new,
        )
        labels = _without(policy.metadata.labels, last.labels) if policy else {}
        return Write(
            tenant,
            _nested(fields),
            labels | our_labels | {SET_LABEL: self._name},
            annotations | {APPLIED_ANNOTATION: msgspec.json.encode(applied).decode()},
        )

    def revocation(self, tenant: Tenant) -> Write | None:
        """The template's revokedKeys and nothing else of it, if the tenant's policy lacks any."""
        if not (self._revokes and (policy := tenant.policy)):
            return None
        had = policy.spec.get(_REVOKED, [])
        revoked = list(dict.fromkeys([*had, *self._rendered(tenant)[0][_REVOKED]]))
        if revoked == had:
            return None
        kept = [key for key in policy.spec.get(_KEPT, []) if key not in revoked]  # the CRD forbids both
        spec = _without(policy.spec, [_KEPT]) | {_REVOKED: revoked} | ({_KEPT: kept} if kept else {})
        return Write(tenant, spec, policy.metadata.labels, policy.metadata.annotations)

    def _with_trigger(self, earlier: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self._trigger, *earlier))))[:_TRIGGERS_KEPT]

    def _rendered(self, tenant: Tenant) -> tuple[Json, dict[str, str]]:
        # A variable can only stand inside a JSON string, and no character of an object's name can end one.
        values = {"NAME": tenant.key.name, "NAMESPACE": tenant.key.namespace}

        def value(found: re.Match[str]) -> str:
            return found[0][1:] if found[1] else values[found[2]].removeprefix(found[3] or "")

        fields, labels = msgspec.json.decode(_VARIABLE.sub(value, self._text))
        revoked = tenant.policy.spec.get(_REVOKED, []) if tenant.policy else []
        if fields["key"].get("kms", {}).get("name") in revoked:
            del fields["key"]  # the tenant has had to choose another
        return fields, labels


def admission(tenant: Tenant) -> Write:
    """A new tenant has become Ready, and is one of the fleet from now on."""
    assert tenant.policy
    metadata, applied = tenant.policy.metadata, msgspec.structs.replace(Applied.of(tenant.policy), new=False)
    annotations = metadata.annotations | {APPLIED_ANNOTATION: msgspec.json.encode(applied).decode()}
    return Write(tenant, tenant.policy.spec, metadata.labels, annotations)


def _held(fields: Json) -> Json:
    return fields | {_HOLDS: list(dict.fromkeys([_NEW_KEY, *fields.get(_HOLDS, [])]))}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _without(mapping: Mapping[str, Any], names: Iterable[str]) -> Json:
    dropped = set(names)
    return {name: value for name, value in mapping.items() if name not in dropped}


def _flat(spec: Json) -> Json:
    fields = dict(spec)
    for group in _GROUPS:
        for name, value in fields.pop(group, {}).items():
            fields[f"{group}.{name}"] = value
    return fields


def _nested(fields: Json) -> Json:
    spec: Json = {}
    for path, value in fields.items():
        group, _, name = path.rpartition(".")
        (spec.setdefault(group, {}) if group else spec)[name] = value
    return spec
