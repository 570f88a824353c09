import json
import re
import socket

import aiohttp
import yaml

from service.api import crd_manifest, set_crd_manifest
from service.api.meta import MODE_LABEL
from service.kube.resources import ENCRYPTION_POLICIES, ENCRYPTION_POLICY_SETS, KUBEVIRTS, SECRETS
from service.sandbox import OWN_CRDS, Sandbox, binaries
from service.sandbox.network import free_port
from tests.fleet.sets import SETS, Fleet
from tests.support.controller import CHART, Launcher, render
from tests.support.waiting import eventually
from tests.support.webhooks import WEBHOOKS, on_secret_updates

SPEC = {
    "apiServer": {"name": "kube-apiserver", "kubeconfig": {"secretName": "admin-kubeconfig"}},
    "key": {"generated": {}},
    "rotation": {"every": "90d"},
}
METRIC = r"\b(?:planekeeper|workqueue|controller_runtime|leader_election|rest_client|process)_\w+"
OBSERVE_MODE_ONLY = {"planekeeper_premature_config_changes_total"}


def silent_webhook(port):
    """Holds updates of Secrets for as long as the port is open, so that a sweep lasts until it is scraped."""
    return on_secret_updates("silent.example.com", port, failurePolicy="Ignore", timeoutSeconds=30)


async def start_prometheus(sandbox, target, rules):
    home = sandbox.directory / "prometheus"
    home.mkdir()
    job = {"job_name": "planekeeper", "honor_labels": True, "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job], "rule_files": ["rules.yaml"]}
    (home / "rules.yaml").write_text(yaml.safe_dump(rules))
    (home / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"{sandbox.address}:{free_port(sandbox.address)}"
    program = (await binaries.ensure("prometheus"))["prometheus"]
    process = sandbox.processes.spawn([program, f"--web.listen-address={address}"], home / "log", cwd=home)
    await process.until(lambda: sandbox.node.probe(f"http://{address}/-/ready"))

    async def api(path, **query):
        async with aiohttp.request("GET", f"http://{address}/api/v1/{path}", params=query) as response:
            body = await response.json()
        assert body["status"] == "success", (query, body)
        return body["data"]

    return api


async def test_prometheus_follows_a_rotation_and_has_every_metric_that_the_chart_queries(tmp_path):
    objects = await render({"prometheusRule": {"enabled": True}})
    (rules,) = (each["spec"] for each in objects if each["kind"] == "PrometheusRule")
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    queries = [rule["expr"] for rule in rules["groups"][0]["rules"]] + [
        target["expr"].replace("$namespace", ".*").replace("$__rate_interval", "5m")
        for panel in panels
        for target in panel.get("targets", [])
    ]

    async with Sandbox.start(tmp_path) as sandbox, Launcher(sandbox, "tenant") as launcher:
        await sandbox.install_crds([crd_manifest(), set_crd_manifest(), *OWN_CRDS])
        await sandbox.create_namespace("tenant")
        kubevirt = {"metadata": {"name": "kubevirt", "labels": {MODE_LABEL: "observe"}}, "spec": {}}
        await sandbox.client.create(KUBEVIRTS, "tenant", kubevirt)
        fleet = Fleet(sandbox, "fleet")
        await fleet.add("a")
        await fleet.create()
        controller = await launcher.start(["encryptionpolicy", *SETS, "kubevirt"], namespaces=[])
        api = await start_prometheus(sandbox, controller.address, rules)

        async def result(query):
            return (await api("query", query=query))["result"]

        async def sees(query):
            async def found():
                assert await result(query), f"{query}\n{controller.process.log_tail(20)}"
                return True

            await eventually(found, interval=0.25)

        guest = await sandbox.create_guest("tenant", replicas=1)
        await guest.client.create(SECRETS, "default", {"metadata": {"name": "swept"}})
        (old,) = guest.pods()
        old.hold()
        with socket.create_server(("127.0.0.1", 0)) as silent:
            await guest.client.create(WEBHOOKS, None, silent_webhook(silent.getsockname()[1]))
            await sandbox.client.create(
                ENCRYPTION_POLICIES, "tenant", {"metadata": {"name": "main"}, "spec": SPEC}
            )
            await sees(
                'planekeeper_gate_blockers{namespace="tenant",name="main",reason="PodTerminating"} == 1'
            )
            await sees('planekeeper_rotation_phase{phase="ReadOnlyDeploy"} == 1')
            old.release()
            await sees("planekeeper_sweep_objects_remaining")
        await sees("planekeeper_ready == 1")
        await sees('planekeeper_escrowed{namespace="tenant",reason="NoRecipient"} == 0')
        await sees("planekeeper_rotation_duration_seconds_count == 1")
        await sees("planekeeper_swept_objects_total >= 1")
        await sandbox.client.patch(ENCRYPTION_POLICIES, "tenant", "main", {"spec": {"paused": True}})
        await sees("planekeeper_paused == 1")

        await sees('planekeeper_set_halted{name="fleet"} == 1')  # its tenant has no kubeconfig
        await sandbox.client.delete(ENCRYPTION_POLICY_SETS, None, "fleet")
        await sees("absent(planekeeper_set_halted)")
        await sandbox.client.delete(ENCRYPTION_POLICIES, "fleet-a", "kas")

        for query in queries:
            await result(query)
        queried = set(re.findall(METRIC, " ".join(queries)))
        assert queried - set(await api("label/__name__/values")) == OBSERVE_MODE_ONLY

        await sandbox.client.delete(ENCRYPTION_POLICIES, "tenant", "main")
        await sees('absent({kind="EncryptionPolicy",job="planekeeper"})')
        assert not controller.denials()
