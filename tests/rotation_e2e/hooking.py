"""Stands in for the Job controller, which the sandbox does not run."""

import yaml

from service.kube.resources import JOBS
from tests.support import eventually
from tests.support.controller import ROOT

EXAMPLE = yaml.safe_load((ROOT / "examples" / "hook-etcd-snapshot.yaml").read_text())
_ENDINGS = {True: ("SuccessCriteriaMet", "Complete"), False: ("FailureTarget", "Failed")}


async def next_job(plane):
    async def unfinished():
        return [job for job in await plane.client.list(JOBS, plane.namespace) if not job["status"]]

    (job,) = await eventually(unfinished, timeout=500)
    return job


async def finish(plane, job, *, well=True):
    time, reason = (
        job["metadata"]["creationTimestamp"],
        "CompletionsReached" if well else "BackoffLimitExceeded",
    )
    status = {
        "startTime": time,
        "conditions": [{"type": kind, "status": "True", "reason": reason} for kind in _ENDINGS[well]],
        **({"completionTime": time, "succeeded": 1} if well else {"failed": 1}),
    }
    await plane.client.patch(
        JOBS, plane.namespace, job["metadata"]["name"], {"status": status}, subresource="status"
    )
