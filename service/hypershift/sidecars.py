"""The containers and volumes of each cloud's KMS plugin. `rank` 0 is the active role, 1 the backup."""

from service.api.hypershift import AWS, AZURE, IBM
from service.api.meta import Json
from service.hypershift import names
from service.hypershift.sources import Source, role, socket
from service.keys.key import Plugin

SOCKET_VOLUME = "kms-socket"
KUBECONFIG_VOLUME = "localhost-kubeconfig"  # the Deployment's own, which token minters mount
AWS_SECRET, AZURE_SECRET = "kms-creds", "azure-kms-config"
AWS_SECRET_KEY, AZURE_SECRET_KEY, IBM_SECRET_KEY = "credentials", "cloud.conf", "iam_apikey"

AWS_PREFIX, AZURE_PREFIX, IBM_CONTAINER = "aws-kms-", "azure-kms-provider-", "ibmcloud-kms"
AWS_MINTER, AZURE_MINTER = "aws-kms-token-minter", "azure-kms-token-minter"
CONTAINERS = (
    *(prefix + role(rank) for prefix in (AWS_PREFIX, AZURE_PREFIX) for rank in (0, 1)),
    AWS_MINTER,
    AZURE_MINTER,
    IBM_CONTAINER,
)
VOLUMES = (
    SOCKET_VOLUME,
    "aws-kms-credentials",
    "aws-kms-token",
    "azure-kms-credentials",
    "azure-kms-cloud-token",
    "kms-cert",
    "ibmcloud-kms-kp",
    "ibmcloud-kms-credentials",
    "pod-identity-token",
)

_TOKENS = "/var/run/secrets/openshift/serviceaccount"
_SOCKETS: Json = {"name": SOCKET_VOLUME, "emptyDir": {}}
_TMP: Json = {"name": "tmp-dir", "emptyDir": {}}  # HyperShift's own, where it wrote the template


def plugin(source: Source, rank: int) -> Plugin:
    return {AWS: _aws, AZURE: _azure, IBM: _ibm}[source.provider](source, rank)


def with_read_only_root(plugin: Plugin) -> Plugin:
    """What HyperShift does to every container when it writes a template.

    Apply it at that point too. In a revision it would change the name, and an upgrade would restart pods.
    """
    containers, needs_tmp = [], False
    for sidecar in plugin.sidecars:
        mounts = sidecar.get("volumeMounts", [])
        if all(mount["mountPath"] != "/tmp" for mount in mounts):
            mounts, needs_tmp = [*mounts, _mount(_TMP["name"], "/tmp")], True
        context = sidecar.get("securityContext", {}) | {"readOnlyRootFilesystem": True}
        containers.append(sidecar | {"securityContext": context, "volumeMounts": mounts})
    return Plugin(tuple(containers), plugin.volumes + (_TMP,) * needs_tmp, plugin.volume_mounts)


def _aws(source: Source, rank: int) -> Plugin:
    assert source.key.aws
    access, port, sockets = source.access, 8080 + rank, _mount(SOCKET_VOLUME, "/var/run")
    sidecar = _sidecar(AWS_PREFIX + role(rank), access.image, port, "healthz") | {
        "args": _flags(
            ("--key", source.key.aws.arn),
            ("--region", access.region),
            ("--listen", socket(AWS, rank)),
            ("--health-port", f":{port}"),
        ),
        "env": _env(
            AWS_SHARED_CREDENTIALS_FILE=f"/aws/{AWS_SECRET_KEY}",
            AWS_SDK_LOAD_CONFIG="true",
            AWS_EC2_METADATA_DISABLED="true",
        ),
        "volumeMounts": [_mount("aws-kms-credentials", "/aws"), _mount("aws-kms-token", _TOKENS), sockets],
    }
    minter = _minter(AWS_MINTER, access.minter_image, "aws-kms-token", "/var/secrets/localhost-kubeconfig")
    volumes = (_secret("aws-kms-credentials", AWS_SECRET), _SOCKETS, _in_memory("aws-kms-token"))
    return Plugin((minter, sidecar), volumes, (sockets,))


def _azure(source: Source, rank: int) -> Plugin:
    assert source.key.azure
    key, access, port, sockets = source.key.azure, source.access, 8787 + rank, _mount(SOCKET_VOLUME, "/opt")
    arguments = _flags(
        ("--keyvault-name", key.key_vault_name),
        ("--key-name", key.key_name),
        ("--key-version", key.key_version),
        ("--listen-addr", f"unix://{socket(AZURE, rank)}"),
        ("--healthz-port", str(port)),
        ("--metrics-addr", str(8095 + rank)),
        ("--healthz-path", "/healthz"),
        ("--config-file-path", "/etc/kubernetes/azure.json"),
        ("-v", "1"),
    )
    sidecar = _sidecar(AZURE_PREFIX + role(rank), access.image, port, "/healthz")
    sidecar["args"] = [*arguments, "--managed-hsm"] if source.managed_hsm else arguments
    if access.client_id:
        identity, path = _in_memory("azure-kms-cloud-token"), _TOKENS
        minters = [_minter(AZURE_MINTER, access.minter_image, identity["name"], "/etc/kubernetes")]
        sidecar["env"] = _env(
            AZURE_CLIENT_ID=access.client_id,
            AZURE_TENANT_ID=access.tenant_id,
            AZURE_FEDERATED_TOKEN_FILE=f"{_TOKENS}/token",
        )
    else:
        attributes = {"secretProviderClass": "managed-azure-kms"}
        csi = {"driver": "secrets-store.csi.k8s.io", "readOnly": True, "volumeAttributes": attributes}
        identity, path, minters = {"name": "kms-cert", "csi": csi}, "/mnt/certs", []
    sidecar["volumeMounts"] = [
        _mount("azure-kms-credentials", "/etc/kubernetes"),
        sockets,
        _mount(identity["name"], path) | {"readOnly": True},
    ]
    items = [{"key": AZURE_SECRET_KEY, "path": "azure.json"}]
    volumes = (_secret("azure-kms-credentials", AZURE_SECRET, items=items), _SOCKETS, identity)
    return Plugin((sidecar, *minters), volumes, (sockets,))


def _ibm(source: Source, rank: int) -> Plugin:
    access, sockets = source.access, _mount(SOCKET_VOLUME, "/tmp")
    entries = {
        str(entry.key_version): {
            "crkID": entry.crk_id,
            "instanceID": entry.instance_id,
            "correlationID": entry.correlation_id,
            "url": entry.url,
            "serviceToService": not access.credentials,
        }
        for entry in source.key_list
    }
    env = _env(
        LOG_LEVEL="info",
        NUM_LEN_BYTES="4",
        CACHE_TIMEOUT_IN_HOURS="1",
        RESTART_DELAY_IN_SECONDS="0",
        UNIX_SOCKET_PATH=socket(IBM, rank),
        KP_TIMEOUT="10",
        KP_WDEK_PATH="/tmp/kp/wdek",
        KP_STATE_PATH="/tmp/kp/state",
        HEALTHZ_PATH="/healthz",
        HEALTHZ_PORT=":8081",
        KP_DATA_JSON=names.go_json(dict(sorted(entries.items()))),
        REGION=access.region,
    )
    token = {"serviceAccountToken": {"expirationSeconds": 900, "path": "pod-identity-token"}}
    volumes = [
        _SOCKETS,
        _secret("ibmcloud-kms-kp", "kp-wdek-secret", optional=True),
        {"name": "pod-identity-token", "projected": {"sources": [token]}},
    ]
    if access.credentials:
        reference = {"name": access.credentials, "key": IBM_SECRET_KEY}
        env.append({"name": "API_KEY", "valueFrom": {"secretKeyRef": reference}})
        volumes.append(_secret("ibmcloud-kms-credentials", access.credentials))
    sidecar = _sidecar(IBM_CONTAINER, access.image, 8081, "healthz/liveness") | {
        "ports": _ports(8001),
        "env": env,
        "volumeMounts": [
            _mount("ibmcloud-kms-kp", "/tmp/kp"),
            sockets,
            _mount("pod-identity-token", "/etc/pod-identity-token"),
        ],
    }
    return Plugin((sidecar,), tuple(volumes), (sockets,))


def _container(name: str, image: str, memory: str) -> Json:
    resources = {"requests": {"cpu": "10m", "memory": memory}}
    return {"name": name, "image": image, "imagePullPolicy": "IfNotPresent", "resources": resources}


def _sidecar(name: str, image: str, port: int, health_path: str) -> Json:
    probe = {
        "httpGet": {"path": health_path, "port": port, "scheme": "HTTP"},
        "initialDelaySeconds": 120,
        "timeoutSeconds": 160,
        "periodSeconds": 300,
        "successThreshold": 1,
        "failureThreshold": 3,
    }
    return _container(name, image, "10Mi") | {"ports": _ports(port), "livenessProbe": probe}


def _minter(name: str, image: str, token_volume: str, kubeconfig_folder: str) -> Json:
    return _container(name, image, "30Mi") | {
        "command": ["/usr/bin/control-plane-operator", "token-minter"],
        "args": _flags(
            ("--token-audience", "openshift"),
            ("--service-account-namespace", "kube-system"),
            ("--service-account-name", "kms-provider"),
            ("--token-file", f"{_TOKENS}/token"),
            ("--kubeconfig", f"{kubeconfig_folder}/kubeconfig"),
        ),
        "volumeMounts": [_mount(token_volume, _TOKENS), _mount(KUBECONFIG_VOLUME, kubeconfig_folder)],
    }


def _literal(text: str) -> str:
    """The kubelet would replace `$(NAME)` with a variable's value."""
    return text.replace("$", "$$")


def _flags(*flags: tuple[str, str]) -> list[str]:
    return [f"{flag}={_literal(value)}" for flag, value in flags]


def _env(**variables: str) -> list[Json]:
    return [{"name": name, "value": _literal(value)} for name, value in variables.items()]


def _ports(port: int) -> list[Json]:
    return [{"name": "http", "containerPort": port, "protocol": "TCP"}]


def _mount(volume: str, path: str) -> Json:
    return {"name": volume, "mountPath": path}


def _secret(volume: str, secret: str, **options: object) -> Json:
    return {"name": volume, "secret": {"secretName": secret, **options}}


def _in_memory(volume: str) -> Json:
    return {"name": volume, "emptyDir": {"medium": "Memory"}}
