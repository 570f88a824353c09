"""The files in keyrings/ were written by released versions. They are never edited, only added to."""

import json
from pathlib import Path

import pytest

from service.keys import keyring, keyring_format
from service.keys.revision import for_rollout

FOLDER = Path(__file__).parent / "keyrings"
# A release that rendered another revision from the same keyring would restart every apiserver it manages.
REVISIONS = {
    "v1-idle": "d386433ed69d05-44136f",
    "v1-read-only-deploy": "a563855490afce-fcd250",
    "v1-retiring": "23d825a51ef80d-1b0e74",
}


def test_every_fixture_is_listed():
    assert {path.stem for path in FOLDER.iterdir()} == REVISIONS.keys()


@pytest.mark.parametrize("name", REVISIONS)
def test_a_released_keyring_opens_whole_and_gives_the_same_revision(name):
    content = (FOLDER / f"{name}.json").read_bytes()
    ring = keyring_format.decode(content)
    assert json.loads(keyring_format.encode(ring)) == json.loads(content) | {
        "version": keyring.FORMAT_VERSION
    }
    assert for_rollout(ring).name == REVISIONS[name]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ring: ring.update(version=5, keys=[]), "format version 5"),
        (lambda ring: ring["keys"].pop(ring["active"]), "does not hold"),
        (lambda ring: ring["keys"][ring["active"]].update(name="renamed"), "altered"),
        (lambda ring: ring.update(phase="WritePromote"), "do not agree"),
        (lambda ring: ring.pop("resources"), "missing required field `resources`"),
    ],
)
def test_a_newer_or_damaged_keyring_is_refused(change, cause):
    ring = json.loads((FOLDER / "v1-idle.json").read_bytes())
    change(ring)
    with pytest.raises(keyring_format.UnreadableKeyring, match=cause):
        keyring_format.decode(json.dumps(ring).encode())
