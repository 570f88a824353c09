"""Each parser of ours gives a value or its own error, whatever it is fed, and stays within its limits."""

import json
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from service import documents
from service.api.blockers import Blocked
from service.keys import config, keyring_format
from service.keys.revision import for_rollout
from service.kube.client import decode
from service.kube.errors import KubeError
from service.kube.guest_credentials import guest_credentials
from service.kube.lines import LineSplitter
from service.kube.watch import WatchEvent
from service.workloads import attestation
from tests.inputs.test_configs_and_keys import TEXT

KEYRING = (Path(__file__).parent / "keyrings" / "v1-read-only-deploy.json").read_bytes()
METRICS = (
    f'{attestation.CONFIG_INFO}{{apiserver_id_hash="a",hash="sha256:{"0" * 64}"}} 1\n'
    f'{attestation.KEY_ID_STATUS}{{key_id_hash="b",provider_name="c"}} 1.7e+09\n'
    f'{attestation.TRANSFORMED}{{status="OK",transformation_type="from_storage",transformer_prefix="a:"}} 3\n'
).encode()
EVENTS = b'{"type":"ADDED","object":{"metadata":{"name":"a"}}}\n{"type":"BOOKMARK","object":{}}\n'
KUBECONFIG = b"""\
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://localhost:6443", certificate-authority-data: QQ==}}]
users: [{name: u, user: {token: t}}]
"""
TOKENS = [
    *(bytes([byte]) for byte in b"\0\n\r\t {}[]\"',:-#&*!|\\%=?1\xff"),
    *(
        word.encode()
        for word in ("null", "true", "NaN", "1e999", "<<: ", "&a ", "*a ", "!!binary ", "!!set ")
    ),
    b"9" * 5000,
    b"[" * 2000,
]


def mutations(sample, count):
    rng = random.Random(len(sample))
    for _ in range(count):
        data = bytearray(sample)
        for _ in range(rng.choice((1, 1, 2, 4))):
            at, other = rng.randrange(len(data) + 1), rng.randrange(len(sample))
            insert = rng.choice([b"", rng.choice(TOKENS), sample[other : other + rng.randrange(40)]])
            data[at : at + rng.choice((0, 1, 1, 4, 20))] = insert
        yield bytes(data)


def read_config(data):
    providers = config.parse(data)
    with suppress(Blocked):
        rewritten = config.parse(config.write(providers))
        for pattern, keys in providers.items():
            assert {key.id for key in keys} - {"identity"} <= {key.id for key in rewritten.get(pattern, ())}


def read_keyring(data):
    ring = keyring_format.decode(data)
    assert keyring_format.decode(keyring_format.encode(ring)) == ring
    with suppress(Blocked):
        for_rollout(ring)


def read_metrics(data):
    counters = attestation.Counters()
    for line in data.splitlines():
        counters.add(line)
    assert all(count >= 0 for count in counters.reads.values())
    assert len(attestation.parse(filter(attestation.is_wanted, data.splitlines())).config_hash) in (0, 71)


def read_watch(data):
    splitter = LineSplitter(limit=1000)
    for at in range(0, len(data), 7):
        for line in splitter.feed(data[at : at + 7]):
            decode(line, WatchEvent, "a watch")


def read_kubeconfig(data):
    assert guest_credentials(data, "tenant").server.startswith("https://")


@pytest.mark.parametrize("count", [1500, pytest.param(40_000, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("read", "sample", "error"),
    [
        pytest.param(read_config, TEXT.encode(), documents.DocumentError, id="config"),
        pytest.param(read_keyring, KEYRING, keyring_format.UnreadableKeyring, id="keyring"),
        pytest.param(read_metrics, METRICS, attestation.UnreadableMetrics, id="metrics"),
        pytest.param(read_watch, EVENTS, KubeError, id="watch"),
        pytest.param(read_kubeconfig, KUBECONFIG, KubeError, id="kubeconfig"),
    ],
)
def test_mutated_input_is_read_or_refused(read, sample, error, count):
    read(sample)
    refused = 0
    for data in mutations(sample, count):
        try:
            read(data)
        except error:
            refused += 1
    assert 0 < refused < count


BOMBS = {
    "aliases": "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
    "merges": "a0: &a0 {x: y}\n"
    + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
    "long text, repeated": f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 10_000}]",
    "a cycle": "a: &a [*a]",
    "nesting": "[" * 900 + "]" * 900,
    "many values": "[" + "1," * 400_000 + "]",
    "size": "#" * (documents.MAX_BYTES + 1),
}
UNDER_A_CAP = """
import json, resource, sys
from service import documents
resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for text in json.load(sys.stdin):
    try:
        documents.load_all(text.encode())
    except documents.DocumentError as error:
        print(error)
"""


def test_bombs_are_refused_under_a_memory_cap():
    command = [sys.executable, "-c", UNDER_A_CAP]
    done = subprocess.run(command, input=json.dumps(list(BOMBS.values())), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ["the limit of" in line for line in done.stdout.splitlines()] == [True] * len(BOMBS)
