"""What each version of Kubernetes can do for a guest."""

import re
from collections.abc import Sequence

from service.api.blockers import Blocker, Reason
from service.keys import patterns

Version = tuple[int, int]

LOWEST_SUPPORTED = (1, 29)
WILDCARDS = (1, 27)  # an older apiserver takes `*.*` for a resource's name, and encrypts nothing
KMS_V2 = (1, 29)
CONFIG_HASH = (1, 34)  # the first to report which config it has loaded


def parse(git_version: str) -> Version | None:
    match = re.match(r"v([0-9]{1,4})\.([0-9]{1,4})\.", git_version)
    return (int(match[1]), int(match[2])) if match else None


def show(version: Version) -> str:
    return "{}.{}".format(*version)


def refusal(version: Version, *, kms_v2: bool, resources: Sequence[str] | None) -> Blocker | None:
    for wanted, what, since in (
        (kms_v2, "KMS v2", KMS_V2),
        (any(map(patterns.is_wildcard, resources or ())), "a wildcard", WILDCARDS),
    ):
        if wanted and version < since:
            message = f"The guest runs Kubernetes {show(version)}, and {what} needs {show(since)}; upgrade it"
            return Blocker(Reason.UNSUPPORTED_VERSION, message)
    return None
