"""Admission webhooks on updates of Secrets, which is what a sweep sends."""

from service.kube.resources import Resource


def configurations(kind="Validating"):
    plural = f"{kind.lower()}webhookconfigurations"
    return Resource("admissionregistration.k8s.io", "v1", plural, f"{kind}WebhookConfiguration", False)


WEBHOOKS = configurations()


def on_secret_updates(name, port, *, trusting=None, **fields):
    """A configuration with one webhook on loopback. `trusting` is its CA bundle, in base64."""
    webhook = {
        "name": name,
        "clientConfig": {"url": f"https://127.0.0.1:{port}"} | ({"caBundle": trusting} if trusting else {}),
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["UPDATE"]}
        ],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    return {"metadata": {"name": name}, "webhooks": [webhook | fields]}
