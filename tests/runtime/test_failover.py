import signal

from service.kube.resources import DEPLOYMENTS, ENCRYPTION_POLICIES, SECRETS
from service.sandbox.pki import encode
from tests.support.waiting import eventually

ELECTED = {"enabled": True, "leaseDuration": "8s", "renewDeadline": "7s", "retryPeriod": "300ms"}
SPEC = {
    "apiServer": {"name": "kube-apiserver", "kubeconfig": {"secretName": "admin-kubeconfig"}},
    "key": {"generated": {}},
}


async def test_one_rotation_outlives_a_terminated_a_killed_and_a_frozen_leader(
    sandbox, namespace, make_guest, start_controller
):
    guest = await make_guest(replicas=1)
    values = {f"secret-{n}": {"value": encode(b"%d" % n)} for n in range(10)}
    for name, data in values.items():
        await guest.client.create(SECRETS, "default", {"metadata": {"name": name}, "data": data})

    # All start now: one that had not seen the first pod exit would wait 30 s for its identity Lease to age.
    replicas = [await start_controller(values={"leaderElection": ELECTED}) for _ in range(4)]

    async def next_leader():
        leaders = [each for each in replicas if await each.leading()]
        assert len(leaders) == 1
        replicas.remove(leaders[0])
        return leaders[0]

    async def status():
        return (await sandbox.client.get(ENCRYPTION_POLICIES, namespace, "main")).get("status", {})

    async def waits_for(pod, phase):
        async def check():
            now = await status()
            named = [b["message"] for b in now.get("blockers", []) if b["reason"] == "PodTerminating"]
            assert now.get("phase") == phase, now
            return pod.name in str(named)

        await eventually(check)

    async def finished():
        now = await status()
        # The check that follows a rotation is the leader's last write.
        assert {"Ready", "Verified"} <= {c["type"] for c in now["conditions"] if c["status"] == "True"}, now
        return now

    async def versions():
        return {
            (resource.kind, each["metadata"]["name"]): each["metadata"]["resourceVersion"]
            for resource in (SECRETS, DEPLOYMENTS, ENCRYPTION_POLICIES)
            for each in await sandbox.client.list(resource, namespace, metadata_only=True)
        }

    # A held pod keeps the gate shut, so each leader ends in a known phase.
    (first_pod,) = guest.pods()
    first_pod.hold()
    terminated = await eventually(next_leader)
    await sandbox.client.create(ENCRYPTION_POLICIES, namespace, {"metadata": {"name": "main"}, "spec": SPEC})
    await waits_for(first_pod, "ReadOnlyDeploy")
    assert await terminated.stop() == 0

    killed = await eventually(next_leader)
    (second_pod,) = (pod for pod in guest.pods() if pod is not first_pod)
    second_pod.hold()
    first_pod.release()
    await waits_for(second_pod, "WritePromote")
    await killed.kill()

    frozen = await eventually(next_leader)
    await waits_for(second_pod, "WritePromote")
    frozen.signal(signal.SIGSTOP)
    second_pod.release()
    final = await eventually(finished, timeout=300)
    await guest.settled()

    before = await versions()
    frozen.signal(signal.SIGCONT)
    assert await frozen.wait() == 1
    assert "leadership lost" in frozen.log()
    assert await versions() == before
    assert await next_leader()

    assert [entry["state"] for entry in final["history"]] == ["Completed"]
    prefix = f"k8s:enc:secretbox:v1:{final['activeKey']['name']}:".encode()
    assert {value[: len(prefix)] for value in (await guest.stored("secrets")).values()} == {prefix}
    assert {s["metadata"]["name"]: s["data"] for s in await guest.client.list(SECRETS, "default")} == values
