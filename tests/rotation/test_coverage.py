"""Which resources a sweep has to go through."""

import pytest
from msgspec.structs import replace

from service.census import coverage
from service.keys.canary import Mark
from tests.rotation.test_wildcards import ONE, ring_of


@pytest.mark.parametrize(
    ("encrypted", "required"),
    [("cronjobs.batch", ["cronjobs.batch"]), ("*.batch", ["cronjobs.batch"]), ("*.apps", [])],
)
def test_a_resource_that_only_the_mark_knows_to_be_encrypted_has_to_be_served(encrypted, required):
    mark = Mark(served=("cronjobs.batch",), encrypted=("secrets", encrypted))
    ring = coverage.noted(ring_of({"secrets": [ONE]}), (), mark, (), first_contact=False)
    assert list(coverage.required(ring, mark)) == required
    assert not coverage.required(ring, replace(mark, encrypted=("secrets",)))
