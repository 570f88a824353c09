"""Runs the real command in a process of its own, as a user would."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from service.kube.resources import ENCRYPTION_POLICIES

PROGRAMS = Path(sys.executable).parent


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


class Cli:
    def __init__(self, kubeconfig=os.devnull, namespace=None):
        self.env = {"KUBECONFIG": str(kubeconfig), "PATH": f"{PROGRAMS}{os.pathsep}{os.defpath}"}
        self.env["PYTHONPATH"] = str(Path(__file__).parents[2])  # another checkout may be the installed one
        self.flags = ["-n", namespace] if namespace else []

    @asynccontextmanager
    async def start(self, *args, program=PROGRAMS / "planekeeper", env=None, stdout=asyncio.subprocess.PIPE):
        process = await asyncio.create_subprocess_exec(
            program,
            *self.flags,
            *map(str, args),
            env=self.env | (env or {}),
            stdin=asyncio.subprocess.PIPE,
            stdout=stdout,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
                await process.communicate()

    async def __call__(self, *args, stdin="", **options):
        async with self.start(*args, **options) as process:
            return await finished(process, stdin)


async def finished(process, stdin=""):
    async with asyncio.timeout(300):
        out, err = await process.communicate(stdin if isinstance(stdin, bytes) else stdin.encode())
    assert b"Traceback" not in err, err.decode()
    return Done(process.returncode, (out or b"").decode(), err.decode())


def manifest(body, namespace=None):
    metadata = body["metadata"] | ({"namespace": namespace} if namespace else {})
    typed = {"apiVersion": ENCRYPTION_POLICIES.api_version, "kind": ENCRYPTION_POLICIES.kind}
    return json.dumps(typed | body | {"metadata": metadata})


async def report(policy, true, message="", **status):
    """Writes the status that a controller would, with the condition `true` the only true one."""
    found = await policy.client.get(ENCRYPTION_POLICIES, policy.namespace, policy.name)
    common = {"reason": "Test", "message": message, "lastTransitionTime": "2026-01-01T00:00:00Z"}
    conditions = [
        {"type": t, "status": str(t == true), **common} for t in ("Ready", "Reconciling", "Stalled")
    ]
    status |= {"observedGeneration": found["metadata"]["generation"], "conditions": conditions}
    await policy.client.patch(
        ENCRYPTION_POLICIES, policy.namespace, policy.name, {"status": status}, subresource="status"
    )
