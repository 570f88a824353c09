"""Typed, frozen views of Kubernetes objects. Each names only the fields that we use."""

from importlib.resources import files


def crd_manifest() -> str:
    """The EncryptionPolicy CustomResourceDefinition, as YAML."""
    return files(__name__).joinpath("encryptionpolicies.yaml").read_text(encoding="utf-8")
