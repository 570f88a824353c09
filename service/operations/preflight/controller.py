"""Whether a controller will see the policy, and may do what it asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from service.api.arguments import uses_of, words_of
from service.api.meta import Json
from service.api.policy import STATIC_POD, EncryptionPolicy
from service.guest.canary import Right
from service.kube import resources
from service.kube.client import Client
from service.kube.errors import ApiError
from service.kube.resources import ENCRYPTION_POLICIES, PODS, SECRETS, WORKLOADS, Resource
from service.operations.preflight.plan import Check
from service.operations.wording import counted, first_few

_REVIEWS = Resource("authorization.k8s.io", "v1", "subjectaccessreviews", "SubjectAccessReview", False)
_STATUS = Resource(ENCRYPTION_POLICIES.group, ENCRYPTION_POLICIES.version, "encryptionpolicies/status", "")
_LABEL = "app.kubernetes.io/name=planekeeper"
_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Account:
    namespace: str
    name: str
    watches_everywhere: bool = False

    def __str__(self) -> str:
        return f"ServiceAccount {self.namespace}/{self.name}"


async def check_controller(
    client: Client, policy: EncryptionPolicy, named: Account | None, *, reads_config_maps: bool
) -> Check:
    namespace, unchecked = policy.metadata.namespace, "so the controller's rights were not checked"
    try:
        found = [] if named else await client.list(resources.DEPLOYMENTS, labels=_LABEL)
        if not (named or found):
            return "warning", f"No Deployment is labelled {_LABEL}, {unchecked}; see --controller"
        accounts = [named] if named else [each for d in found for each in _accounts(d, namespace)]
        if not accounts:
            message = f"No installed controller runs `encryptionpolicy` in namespace {namespace}"
            return "failed", f"{message}; see the chart's `controllers` and `namespaces`"
        for account in accounts:  # with shards, any one of them may be the policy's
            needs = _needs(policy, account, reads_config_maps)
            if not (denied := [str(each) for each in needs if not await _may(client, account, each)]):
                return "ok", f"The controller's {account} has the {counted(len(needs), 'permission')} needed"
    except ApiError as error:
        return "warning", f"A request was refused, {unchecked}: {error.cause}"
    return "failed", f"The controller's {account} may not {first_few(denied, _SHOWN)}"


def _accounts(deployment: Json, namespace: str) -> Iterator[Account]:
    pod = deployment["spec"]["template"]["spec"]
    for container in pod["containers"]:
        words = words_of(container)
        env = {each["name"]: each.get("value", "") for each in container.get("env", [])}
        controllers, namespaces = (_listed(words, env, name) for name in ("controllers", "namespace"))
        runs = "run" in words and (not controllers or "encryptionpolicy" in controllers)
        if runs and (not namespaces or namespace in namespaces):
            name = pod.get("serviceAccountName") or "default"
            yield Account(deployment["metadata"]["namespace"], name, not namespaces)


def _listed(words: list[str], env: dict[str, str], flag: str) -> list[str]:
    given = [use.value or "" for use in uses_of(words, flag)]
    return ",".join(given or [env.get(f"PLANEKEEPER_{flag.upper()}", "")]).replace(",", " ").split()


def _needs(policy: EncryptionPolicy, account: Account, reads_config_maps: bool) -> Sequence[Right]:
    spec, here = policy.spec, policy.metadata.namespace
    kind, rolls = spec.api_server.kind, spec.delivery.reload is None
    verbs = [
        (ENCRYPTION_POLICIES, "get"),
        (_STATUS, "patch"),
        (SECRETS, "get create patch delete" if rolls else "get create patch"),
        (resources.EVENTS, "create patch"),
        (PODS, "get") if kind == STATIC_POD else (WORKLOADS[kind], "get patch" if rolls else "get"),
    ]
    if rolls and kind == "StatefulSet":
        verbs.append((PODS, "delete"))
    if reads_config_maps:
        verbs.append((resources.CONFIG_MAPS, "get"))
    if spec.rotation.hooks:
        verbs += [(resources.CRON_JOBS, "get"), (resources.JOBS, "get create")]
    needs = [Right(verb, resource, here) for resource, each in verbs for verb in each.split()]
    for resource in (ENCRYPTION_POLICIES, SECRETS, PODS, *WORKLOADS.values()):
        needs += [
            Right(verb, resource, "" if account.watches_everywhere else here) for verb in ("list", "watch")
        ]
    return needs + [Right(verb, resources.NODES) for verb in ("get", "list") if kind == STATIC_POD]


async def _may(client: Client, account: Account, right: Right) -> bool:
    attributes = right.spec["resourceAttributes"]
    attributes["resource"], _, attributes["subresource"] = attributes["resource"].partition("/")
    review = {
        "user": f"system:serviceaccount:{account.namespace}:{account.name}",
        "groups": [
            "system:authenticated",
            "system:serviceaccounts",
            f"system:serviceaccounts:{account.namespace}",
        ],
        "resourceAttributes": attributes,
    }
    return bool((await client.create(_REVIEWS, None, {"spec": review})).get("status", {}).get("allowed"))
