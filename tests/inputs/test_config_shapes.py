"""YAML is done once for each shape of config. That must change no byte and no key."""

import base64
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.documents import DocumentError
from service.keys import config
from service.keys.key import PLAINTEXT, Key, Kms

NAME, SECRET = "key-0123456789ab", base64.b64encode(bytes(range(32))).decode()
LOOKALIKE = f"name: {NAME}\n    secret: {SECRET}\n"

names = st.binary(min_size=6, max_size=6).map(lambda data: f"key-{data.hex()}") | st.sampled_from(
    ["1e3", "old"]
)
local = st.builds(Key, st.sampled_from(["aescbc", "secretbox"]), names, st.binary(min_size=32, max_size=32))
other = st.sampled_from([PLAINTEXT, Key("kms", NAME, kms=Kms(LOOKALIKE, api_version="v1"))])
keys = st.lists(local | other, min_size=1, max_size=4).map(tuple)


def both_ways(function, argument):
    def outcome():
        config._parse.cache_clear()
        config._write.cache_clear()
        try:
            return function(argument)
        except DocumentError as error:
            return str(error)

    with patch.object(config, "_by_shape", return_value=None):
        plainly = outcome()
    assert outcome() == plainly
    return plainly


@given(st.dictionaries(st.sampled_from(["secrets", "configmaps", "*.apps"]), keys, min_size=1))
def test_a_config_is_written_and_read_as_it_would_be_by_itself(providers):
    both_ways(config.parse, both_ways(config.write, providers))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("kind:", f"notes: |\n  {LOOKALIKE}kind:"),
        ("kind:", f"spare:\n    {LOOKALIKE}kind:"),
        ("- name:", "- extra: 1\n        name:"),
        ("=\n", "=\n          more\n"),
        (f"name: {NAME}", f"name: '{NAME}'"),
        (f"name: {NAME}", f"name: my name: {NAME}"),
        ("  - secrets\n", "  - secrets\n- resources: [pods]\n  providers: *all\n"),
        ("identity: {}", "identity: {a: .nan, b: !!binary AA==}"),
    ],
)
def test_a_config_that_only_looks_like_ours_is_read_as_it_would_be_by_itself(old, new):
    ours = config.write({"secrets": (Key("aescbc", NAME, bytes(range(32))), PLAINTEXT)}).decode()
    assert old in ours
    both_ways(config.parse, ours.replace("- providers:", "- providers: &all").replace(old, new).encode())


def test_a_fleets_configs_have_one_shape():
    for cache in (config._to_json, config._to_yaml):
        cache.cache_clear()
    for number in range(5):
        providers = {
            "secrets": (Key("secretbox", f"key-abcdef00000{number}", bytes([number]) * 32), PLAINTEXT)
        }
        assert config.parse(config.write(providers)) == providers
    assert (config._to_json.cache_info().misses, config._to_yaml.cache_info().misses) == (1, 1)
