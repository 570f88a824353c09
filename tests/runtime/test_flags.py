import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from service.cli.run import command
from service.runtime.manager import Settings
from tests.support.escrow import IDENTITY, RECIPIENT


def parse(*args):
    return command.make_context("run", list(args)).params


def test_every_flag_has_a_variable_named_after_it():
    for flag in command.params:
        assert flag.envvar == "PLANEKEEPER_" + flag.opts[0][2:].upper().replace("-", "_")


def test_a_variable_sets_a_flag_and_the_command_line_wins(monkeypatch):
    monkeypatch.setenv("PLANEKEEPER_WORKERS", "3")
    monkeypatch.setenv("PLANEKEEPER_LEADER_ELECT", "true")
    monkeypatch.setenv("PLANEKEEPER_RECONCILE_TIMEOUT", "2m")
    monkeypatch.setenv("PLANEKEEPER_NAMESPACE", "a,b")
    given = parse("--workers=5")
    assert (given["workers"], given["leader_elect"], given["reconcile_timeout"]) == (5, True, 120)
    assert [name for names in given["namespace"] for name in names] == ["a", "b"]


@pytest.mark.parametrize(("text", "seconds"), [("250ms", 0.25), ("1.5s", 1.5), ("1h30m", 5400)])
def test_a_duration_is_written_as_in_a_policy(text, seconds):
    assert parse(f"--reconcile-timeout={text}")["reconcile_timeout"] == seconds


def test_leader_election_is_off_unless_asked_for():
    assert parse()["leader_elect"] is False


@pytest.mark.parametrize("selector", ["shard=a", "a.io/b!=c,!d", "shard in (a, b),tier notin (x)", "a="])
def test_a_label_selector_may_use_all_of_kubernetes_syntax(selector):
    assert parse(f"--watch-label-selector={selector}")["watch_label_selector"] == selector


@pytest.mark.parametrize(
    ("args", "env", "named"),
    [
        (["--workers=0"], {}, "--workers"),
        ([], {"PLANEKEEPER_WORKERS": "many"}, "PLANEKEEPER_WORKERS"),
        (["--controllers=nope"], {}, "encryptionpolicy"),
        (["--namespace=Not_One"], {}, "Not_One"),
        (["--watch-label-selector=a in b"], {}, "label selector"),
        (["--metrics-bind-address=8080"], {}, "HOST:PORT"),
        (["--reconcile-timeout=60"], {}, "duration"),
        (["--reconcile-timeout=0s"], {}, "duration"),
        (["--reconcile-timeout=1h30"], {}, "duration"),
        (["--leader-election-renew-deadline=20s"], {}, "lease duration"),
        (["--no-such-flag"], {}, "--no-such-flag"),
    ],
)
def test_a_bad_value_fails_at_start_with_one_line(args, env, named, tmp_path):
    result = CliRunner().invoke(command, [f"--kubeconfig={tmp_path / 'absent'}", *args], env=env)
    (line,) = result.output.splitlines()
    assert result.exit_code == 2
    assert named in line


def test_sets_are_off_unless_asked_for_so_the_default_lease_keeps_its_name():
    assert Settings().lease_name(parse()["controllers"]) == "planekeeper-43783b0a63"
    assert parse("--controllers=encryptionpolicyset")["controllers"] == ["encryptionpolicyset"]


def test_the_variable_for_recipients_is_split_at_commas_as_an_ssh_key_has_spaces(monkeypatch):
    public = Ed25519PrivateKey.generate().public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    recipients = (RECIPIENT, f"{public.decode()} someone@example.com")
    monkeypatch.setenv("PLANEKEEPER_ESCROW_RECIPIENT", ", ".join(recipients))
    assert parse()["escrow_recipient"] == recipients


def test_an_identity_in_place_of_a_recipient_is_refused_and_not_echoed():
    result = CliRunner().invoke(command, [f"--escrow-recipient={IDENTITY}"])
    assert (result.exit_code, "private key" in result.output) == (2, True)
    assert str(IDENTITY) not in result.output
