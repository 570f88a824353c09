"""What a user applies to make a control plane."""

import base64
import json

from tests.oracle import hypershift
from tests.oracle.configs import Provider
from tests.walks.world.management import secret

NAME, POLICY, RELOADED, OWN_CONFIG = "kube-apiserver", "main", "encryption-config", "own-config"
RELOAD_FLAG = "--encryption-provider-config-automatic-reload=true"
CONFIG_FLAG = "--encryption-provider-config="
BATCH_OFF = "--runtime-config=batch/v1=false"
HOST_FOLDER, ORDER = "/etc/kubernetes/encryption", "planekeeper-host-config"
HOST_PATH = f"{HOST_FOLDER}/config.yaml"
WORKLOADS = {"Deployment": "deployments.apps", "StatefulSet": "statefulsets.apps"}
OWN_KEY = Provider("aescbc", "key1", b"the key from before Planekeeper!")
HOSTED_KEY = OWN_KEY._replace(name=hypershift.aescbc_name(OWN_KEY.secret))
MIRROR = "kas-secret-encryption-config"


def own_config(key=OWN_KEY):
    keys = [{"name": key.name, "secret": base64.b64encode(key.secret).decode()}]
    return _config([{"aescbc": {"keys": keys}}, {"identity": {}}])


def plain_config():
    return _config([{"identity": {}}])


def _config(providers):
    header = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    return json.dumps(header | {"resources": [{"resources": ["secrets"], "providers": providers}]}).encode()


def workload(kind, replicas, config_secret, *, reloads):
    container, labels = {"name": NAME, "command": [NAME], "args": []}, {"app": NAME}
    pod = {"containers": [container]}
    if config_secret:
        container["args"] = [f"{CONFIG_FLAG}/config/config.yaml", *[RELOAD_FLAG] * reloads]
        container["volumeMounts"] = [{"name": "config", "mountPath": "/config"}]
        pod["volumes"] = [{"name": "config", "secret": {"secretName": config_secret}}]
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "replicas": replicas, "template": template}
    return {"kind": kind, "metadata": {"name": NAME}, "spec": spec}


def api_server(kind):
    return {"kind": kind, "name": NAME, "kubeconfig": {"secretName": "admin"}}


def delivery(kind, *, reloads):
    if kind == "StaticPod":
        return {"mode": "Reload", "reload": {"hostPath": HOST_PATH}}
    return {"mode": "Reload", "reload": {"secretName": RELOADED}} if reloads else {"mode": "Rollout"}


def kubeconfig(tenant):
    return secret("admin", {"kubeconfig": f"https://{tenant}".encode()})


def own_key(name, number):
    return secret(name, {"key": f"{name} {number}".encode().ljust(32, b".")})


def cron_job(name):
    return {"metadata": {"name": name}, "spec": {"jobTemplate": {"spec": {}}}}


def flags(template):
    container = next(each for each in template["spec"]["containers"] if each["name"] == NAME)
    return [*container["command"], *container.get("args", ())]


def config_file(template):
    """The Secret and the data key that a pod of this template reads its config from, or None."""
    paths = [flag.removeprefix(CONFIG_FLAG) for flag in flags(template) if flag.startswith(CONFIG_FLAG)]
    if not paths:
        return None
    folder, _, key = paths[-1].rpartition("/")
    container = next(each for each in template["spec"]["containers"] if each["name"] == NAME)
    volume = next(each["name"] for each in container["volumeMounts"] if each["mountPath"] == folder)
    return next(
        each["secret"]["secretName"] for each in template["spec"]["volumes"] if each["name"] == volume
    ), key
