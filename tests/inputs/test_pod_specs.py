"""Pod specs as people write them, through the code that the controller reads them with."""

import random
import shlex
import subprocess

import msgspec
import pytest

from service.api.blockers import Blocked
from service.api.meta import ManagedMetadata, Secret
from service.api.workloads import Pod, PodMetadata, Workload
from service.keys.revision import Revision
from service.reconcilers.encryption import sources
from service.reconcilers.encryption.reader import Reader
from service.workloads import podspec
from service.workloads.podspec import CONFIG_FLAG, RELOAD_FLAG, UNKNOWN, SecretFile, shell
from service.workloads.reload import Reload
from service.workloads.replicas import Replicas
from service.workloads.rollout import Rollout
from tests.support.rotation import config_text, local_provider

CONFIG = config_text(local_provider("aescbc", "old", b"k" * 32))
FLAG = f"{CONFIG_FLAG}=/enc/c.yaml"
OURS = f"{CONFIG_FLAG}=/etc/planekeeper/encryption/config.yaml"
KAS = "kube-apiserver"
MINE = {"secret": {"secretName": "mine"}}
STORED = {
    ("Secret", "mine"): {"c.yaml": CONFIG, "other": CONFIG},
    ("Secret", "pki"): {"tls.crt": "x"},
    ("Secret", "later"): {"c.yaml": CONFIG},
    ("Secret", "vars"): {"DIR": "/enc", "PRIVATE": "hunter2"},
    ("ConfigMap", "vars"): {"DIR": "/enc", "PORT": "7443", "RAW": "$(DIR)"},
    ("ConfigMap", "mine"): {"c.yaml": CONFIG},
}


class Stored(Reader):
    def __init__(self):
        super().__init__(None, "team")

    async def find(self, resource, name, into):
        if (data := STORED.get((resource.kind, name))) is None:
            return None
        if into is Secret:
            return Secret(ManagedMetadata(name), {key: text.encode() for key, text in data.items()})
        return msgspec.convert({"data": data}, into)

    async def list(self, resource, into, labels=""):
        return []


def workload(*command, volume=MINE, mount=(), **container):
    mounts = [{"name": "v", "mountPath": "/enc", **dict(mount)}, *container.pop("mounts", [])]
    container = {"name": "kas", "command": list(command or (KAS, FLAG)), "volumeMounts": mounts} | container
    volumes = [{"name": "v"} | volume, {"name": "scratch", "emptyDir": {}}]
    spec = {
        "selector": {},
        "template": {
            "metadata": {"labels": {"dir": "enc"}},
            "spec": {"containers": [container], "volumes": volumes},
        },
    }
    metadata = {"name": "kas", "namespace": "team"}
    return msgspec.convert({"kind": "Deployment", "metadata": metadata, "spec": spec}, Workload)


async def container_of(it):
    return await sources.apiserver_container(Stored(), it, "kas")


async def rollout(it):
    pods = [Pod(PodMetadata("kas-0", "team", labels={"dir": "enc"}), it.spec.template.spec)]
    container = await container_of(it)
    return Rollout(it, container, pods, await sources.config_secrets(Stored(), Replicas(it, container, pods)))


async def patched(it):
    (action,) = (await rollout(it)).rehearse(Revision(b"new"))
    return action.patch["spec"]["template"]["spec"]["containers"][0]


def projected(*sources):
    return {"projected": {"sources": list(sources)}}


def secret(name, *items, **more):
    return {"secret": {"name": name, "items": [{"key": k, "path": p} for k, p in items], **more}}


def items(*pairs):
    return {"secret": {"secretName": "mine", "items": [{"key": k, "path": p} for k, p in pairs]}}


def value(name, text):
    return {"name": name, "value": text}


def ref(name, kind, holder, key, **more):
    return {"name": name, "valueFrom": {kind: {"name": holder, "key": key, **more}}}


def field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def at(path, **more):
    return workload(KAS, f"{CONFIG_FLAG}={path}", **more)


def script(text, *arguments, **more):
    return workload("/bin/sh", "-c", text, *arguments, **more)


FOUND = {
    "projected": (workload(volume=projected(secret("pki"), secret("mine"))), "mine"),
    "projected first": (workload(volume=projected(secret("mine"), secret("pki"))), "mine"),
    "projected twice": (
        workload(volume=projected(secret("mine", ("other", "c.yaml")), secret("later"))),
        "later",
    ),
    "projected optional": (workload(volume=projected(secret("mine"), secret("gone", optional=True))), "mine"),
    "projected token": (workload(volume=projected(secret("mine"), {"serviceAccountToken": {}})), "mine"),
    "projected map": (
        workload(volume=projected(secret("pki"), {"configMap": {"name": "mine"}})),
        "configmap/mine",
    ),
    "config map": (workload(volume={"configMap": {"name": "mine"}}), "configmap/mine"),
    "dot slash": (workload(volume=items(("c.yaml", "./c.yaml"))), "mine"),
    "item in a folder": (at("/enc/a/b", volume=items(("c.yaml", "a//./b"))), "mine"),
    "item twice": (workload(volume=items(("other", "c.yaml"), ("c.yaml", "c.yaml"))), "mine"),
    "untidy path": (at("//enc/x/.././c.yaml", mount={"mountPath": "/enc/"}), "mine"),
    "data link": (at("/enc/..data/c.yaml"), "mine"),
    "relative path": (at("c.yaml", workingDir="/enc"), "mine"),
    "relative mount": (workload(mount={"mountPath": "enc"}), "mine"),
    "inner mount": (workload(mounts=[{"name": "scratch", "mountPath": "/"}]), "mine"),
    "subPath": (at("/enc", mount={"subPath": "./c.yaml"}), "mine"),
    "subPathExpr": (at("/enc", mount={"subPathExpr": "$(F).yaml"}, env=[value("F", "c")]), "mine"),
    "repeated": (workload(KAS, f"{CONFIG_FLAG}=/no", args=[CONFIG_FLAG, "/enc/c.yaml"]), "mine"),
    "env": (at("$(B)", env=[value("A", "/enc"), value("B", "$(A)/c.yaml"), value("A", "/no")]), "mine"),
    "whole flag": (workload(KAS, "$(F)", env=[value("F", FLAG)]), "mine"),
    "secretKeyRef": (at("$(D)/c.yaml", env=[ref("D", "secretKeyRef", "vars", "DIR")]), "mine"),
    "configMapKeyRef": (at("$(D)/c.yaml", env=[ref("D", "configMapKeyRef", "vars", "DIR")]), "mine"),
    "envFrom": (at("$(X_DIR)/c.yaml", envFrom=[{"prefix": "X_", "secretRef": {"name": "vars"}}]), "mine"),
    "optional": (
        at(
            "$(DIR)/c.yaml",
            envFrom=[{"configMapRef": {"name": "vars"}}],
            env=[ref("DIR", "secretKeyRef", "gone", "DIR", optional=True)],
        ),
        "mine",
    ),
    "label": (at("/$(D)/c.yaml", env=[field("D", "metadata.labels['dir']")]), "mine"),
    "escaped": (at("/$$(D)/c.yaml", mount={"mountPath": "/$(D)"}, env=[value("D", "no")]), "mine"),
    "pod IP": (
        workload(KAS, FLAG, "--advertise-address", "$(IP)", env=[field("IP", "status.podIP")]),
        "mine",
    ),
    "go-runner": (workload("/go-runner", "--log-file", f"/log/{KAS}", args=[f"/bin/{KAS}", FLAG]), "mine"),
    "tini and env": (workload("tini", "-g", "--", "env", "-u", "A", "B=c", KAS, FLAG), "mine"),
    "dumb-init": (
        workload("dumb-init", "-r", "15:2", "gosu", "1000", "hyperkube", "apiserver", FLAG),
        "mine",
    ),
    "image": (workload(command=[], args=[FLAG], image=f"example.com/{KAS}:v1"), "mine"),
    "end of flags": (workload(KAS, FLAG, "--"), "mine"),
    "script": (script(f'exec {KAS} {FLAG} "$@"', "--"), "mine"),
    "script of arguments": (script('ulimit -n 9; exec "$@"', "sh", KAS, FLAG), "mine"),
    "long script": (
        workload(
            "bash",
            "-euo",
            "pipefail",
            "-c",
            f"# Don't start {KAS} early.\nuntil nc -z etcd 2379 >/dev/null 2>&1; do sleep 1; done\nF=c.yaml\n"
            f'exec {KAS} --advertise-address=$(hostname -i) \\\n  {CONFIG_FLAG}="${{DIR}}/$F" "$@" 2>&1\n',
            "bash",
            envFrom=[{"configMapRef": {"name": "vars"}}],
        ),
        "mine",
    ),
}


@pytest.mark.parametrize("case", FOUND)
async def test_the_config_is_found_adopted_and_replaced(case):
    it, holder = FOUND[case]
    delivery = await rollout(it)
    assert delivery.file == SecretFile(holder, "c.yaml")
    assert [key.name for each in delivery.configs for key in each.providers["secrets"]] == ["old"]
    after = podspec.resolved(await patched(it), it, {})
    assert f"{CONFIG_FLAG}={podspec.flag_value(after, CONFIG_FLAG)}" == OURS


@pytest.mark.parametrize(
    ("it", "said"),
    [
        (workload(volume={"hostPath": {"path": "/srv"}}), "hostPath volume v. Copy the file into a Secret"),
        (workload(volume={"csi": {}}), "csi volume v"),
        (workload(mount={"mountPath": "/en"}), "its image"),
        (workload(mounts=[{"name": "scratch", "mountPath": "/enc/c.yaml"}]), "emptyDir volume scratch"),
        (workload(volume=items(("c.yaml", "else"))), "comes from no Secret"),
        (at("$(LATE)", env=[value("LATE", "$(D)/c.yaml"), value("D", "/enc")]), "comes from no Secret"),
        (at("$(RAW)/c.yaml", envFrom=[{"configMapRef": {"name": "vars"}}]), "comes from no Secret"),
        (at("/enc/$(P)", env=[field("P", "metadata.name")]), "cannot be known"),
        (at("$(D)/c.yaml", env=[ref("D", "secretKeyRef", "gone", "DIR")]), "cannot be known"),
        (at("/enc", mount={"subPathExpr": "$(NONE)"}), "subPathExpr"),
        (script(f'exec {KAS} $(cat /flags) "$@"', "sh"), "cannot be known"),
        (
            script(f'. /env; exec {KAS} {CONFIG_FLAG}=$D "$@"', "sh", env=[value("D", "/enc/c.yaml")]),
            "be known",
        ),
        (script(f'D=/a; test -f /x && D=/b; {KAS} {CONFIG_FLAG}=$D "$@"', "sh"), "cannot be known"),
        (script(f"exec {KAS} {FLAG}"), r'"\$@"'),
        (script(f'exec {KAS} "$@"'), r"\$0"),
        (script(f"exec {KAS} '$@'", "sh"), "would not reach"),
        (script(f'exec {KAS} "$@" {FLAG}', "sh"), "would not reach"),
        (script(f'shift; exec {KAS} "$@"', "sh", "x"), "cannot be known"),
        (script(f'f() {{ {KAS} "$@"; }}; f', "sh"), "would not reach"),
        (script(f'echo {KAS} "$@"', "sh"), "would not reach"),
        (workload("/entrypoint.sh", KAS, FLAG), "use Reload"),
        (workload("tini", "--", "k0s", "controller"), "use Reload"),
        (workload(command=[], args=["--v=2"], image="example.com/k0s:v1"), "use Reload"),
    ],
)
async def test_what_cannot_be_told_is_refused_with_a_way_on(it, said):
    with pytest.raises(Blocked, match=said):
        await rollout(it)


async def test_a_projected_source_that_is_gone_may_have_held_the_config():
    delivery = await rollout(workload(volume=projected(secret("mine"), secret("gone"))))
    assert "Secret gone" in delivery.refusal({}, None).blocker.message


async def test_a_value_from_a_secret_reaches_neither_the_workload_nor_a_message():
    env = [ref("P", "secretKeyRef", "vars", "PRIVATE")]
    mounts = [{"name": "scratch", "mountPath": "/log", "subPathExpr": "$(P)"}]
    it = workload(KAS, "--etcd-prefix=/$(P)", "$$(P)", FLAG, env=env, mounts=mounts)
    assert podspec.flag_value(await container_of(it), "--etcd-prefix") == "/hunter2"
    after = await patched(it)
    assert (after["command"], after["env"]) == ([KAS, "--etcd-prefix=/$(P)", "$$(P)", OURS], env)
    assert "hunter2" not in str(after)

    assert "hunter2" not in (await rollout(at("/enc/$(P)", env=env))).refusal({}, None).blocker.message
    with pytest.raises(Blocked, match=r"reads /\$\(P\), which"):
        await rollout(at("/$(P)", env=env))


def test_nothing_is_fetched_for_a_flag_that_is_never_read():
    env = [ref("P", "secretKeyRef", "vars", "PRIVATE")]
    container = {
        "command": [KAS, "--oidc-client-id=$(P)"],
        "env": env,
        "envFrom": [{"secretRef": {"name": "a"}}],
    }
    assert podspec.holders_of(container) == set()


async def test_variables_that_multiply_end_as_unknown():
    env = [value("V0", "x"), *(value(f"V{n + 1}", f"$(V{n})" * 9) for n in range(50))]
    assert UNKNOWN in podspec.flag_value(await container_of(at("$(V50)", env=env)), CONFIG_FLAG)


@pytest.mark.parametrize(
    ("it", "advice"),
    [
        *((workload(KAS, FLAG, f"{RELOAD_FLAG}{on}"), None) for on in ("", "=1", "=True", "=t")),
        *(
            (workload(KAS, FLAG, RELOAD_FLAG, f"{RELOAD_FLAG}={off}"), "the flag --")
            for off in ("0", "F", "False")
        ),
        (workload(KAS, FLAG, f"{RELOAD_FLAG}=$(R)", env=[value("R", "false")]), "the flag --"),
        (at("$(D)/c.yaml", args=[RELOAD_FLAG], env=[value("D", "/enc")]), None),
        (script(f"exec {KAS} {FLAG}"), f"add the flag {RELOAD_FLAG}=true"),
        (script(f"exec {KAS} {FLAG} # {RELOAD_FLAG}"), "the flag --"),
        (script(f"exec {KAS} {FLAG}", "sh", RELOAD_FLAG), "the flag --"),
        (script(f"exec {KAS} {FLAG} {RELOAD_FLAG}"), None),
        (script(f"exec {KAS} $FROM_THE_IMAGE"), None),
        (workload("k0s", "controller"), None),
        (at("/enc/other", args=[RELOAD_FLAG]), f"flags {FLAG} "),
        (workload(KAS, volume=items(("c.yaml", "./a/b"))), f"{CONFIG_FLAG}=/enc/a/b "),
        (at("/enc", args=[RELOAD_FLAG], mount={"subPath": "c.yaml"}), "subPath"),
        (
            at("/c", args=[RELOAD_FLAG], mounts=[{"name": "v", "mountPath": "/c", "subPath": "c.yaml"}]),
            "subPath",
        ),
    ],
)
async def test_reload_names_what_is_missing_wherever_the_flags_can_be_read(it, advice):
    target = await Stored().find(sources.SECRETS, "mine", Secret)
    refusal = Reload(it, await container_of(it), SecretFile("mine", "c.yaml"), target).refusal({}, None)
    assert advice in refusal.blocker.message if advice else refusal is None


async def test_the_port_is_the_flag_then_the_first_port_then_6443():
    ports, source = [{"containerPort": 9443}], [{"configMapRef": {"name": "vars"}}]
    workloads = [
        workload(KAS, "--secure-port", "8443", ports=ports),
        workload(KAS, "--secure-port=$(PORT)", ports=ports, envFrom=source),
        script(f"{KAS} --secure_port=$PORT", envFrom=source),
        workload(KAS, "--secure-port=$(PORT)", ports=ports),
        workload(),
    ]
    assert [podspec.secure_port(await container_of(it)) for it in workloads] == [8443, 7443, 7443, 9443, 6443]


def test_a_real_shell_agrees_on_the_words_of_a_command():
    pieces = ["a", "-b=c", " ", " ", "'x $A y'", '"$A"', "$A.", "${B}", '"$@"', "$@", '"$*"', "$1", "\\ "]
    pieces += ["\\\n", '"\\$A\\q"', "${E:-d}", ".#q", '"it\'s"', " 2>/dev/null ", "$B/z"]
    chance, env, arguments = random.Random(15), {"A": "1 2", "B": "b", "E": ""}, ["sh", "one two", "three"]
    lines = ["show x" + "".join(chance.choices(pieces, k=6)) for _ in range(300)]
    text = "show() { for w; do printf '%s|' \"$w\"; done; echo; }\n" + "\n".join(lines)
    real = subprocess.run(
        ["/bin/sh", "-c", text, *arguments], env=env, capture_output=True, text=True, check=True
    )
    for line, said in zip(lines, real.stdout.splitlines(), strict=True):
        (ours,) = shell.commands(line, arguments, env)
        assert ours[1:] == [word for word in said.split("|") if word], shlex.quote(line)


@pytest.mark.parametrize(
    "text", ['"' + "$(" * 8000, "${" * 8000, "'" * 16_001, "$(" * 8000, "a " * 70_000], ids=len
)
async def test_a_script_that_makes_no_sense_is_refused(text):
    with pytest.raises(Blocked, match="would not reach"):
        await rollout(script(text))
