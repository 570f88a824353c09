from random import Random

import jsonschema

from tests.walks import schema
from tests.walks.world import manifests

START = {
    "apiServer": manifests.api_server("Deployment"),
    "delivery": manifests.delivery("Deployment", reloads=False),
    "key": {"generated": {}},
}


def specs(count):
    random, spec = Random(0), START
    for _ in range(count):
        spec = schema.edited(spec, *schema.draw_edit(random)) or spec
        yield spec


def fields(part, path=()):
    """Those that can be edited."""
    part = part.get("items", part)
    for name, each in part.get("properties", {}).items():
        if not schema.is_immutable(each):
            yield (*path, name)
            yield from fields(each, (*path, name))


def paths(value, path=()):
    for item in value if isinstance(value, list) else [value]:
        for name, each in item.items() if isinstance(item, dict) else ():
            yield (*path, name)
            yield from paths(each, (*path, name))


def rules(part):
    yield from part.get("x-kubernetes-validations", ())
    for each in [*part.get("properties", {}).values(), *([part["items"]] if "items" in part else [])]:
        yield from rules(each)


def test_every_field_that_can_be_edited_is():
    assert (
        set(fields(schema.spec_schema())) - {path for spec in specs(12000) for path in paths(spec)} == set()
    )


def test_the_schema_admits_every_edit():
    validator = jsonschema.Draft4Validator(schema.spec_schema())
    assert [error.message for spec in specs(300) for error in validator.iter_errors(spec)] == []


def test_a_field_that_the_walks_have_never_heard_of_is_edited(monkeypatch):
    new = {"type": "object", "properties": {"mode": {"type": "string", "enum": ["Auto", "Required"]}}}
    known = schema.spec_schema()
    monkeypatch.setattr(
        schema, "spec_schema", lambda: known | {"properties": known["properties"] | {"new": new}}
    )
    assert {"mode": "Required"} in [spec.get("new") for spec in specs(500)]


def test_the_crd_has_no_rule_in_cel_that_passes_the_rules_has_not_been_held_against():
    assert len(list(rules(schema.spec_schema()))) == 15
