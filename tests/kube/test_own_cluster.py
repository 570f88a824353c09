"""A policy with no kubeconfig: the guest is the management cluster itself."""

import pytest
import yaml

from service.api.blockers import Blocked
from service.api.policy import ApiServer
from service.kube.client import connect
from service.kube.credentials import load_credentials
from service.kube.errors import TransportError
from service.kube.resources import NAMESPACES
from service.reconcilers.encryption.reader import Reader
from service.reconcilers.encryption.sources import guest_of
from service.sandbox.pki import Authority
from tests.support.proxy import Proxy, reply

AUTHORITY = Authority("test")
STATIC = ApiServer("kube-apiserver", kind="StaticPod")


async def test_each_apiserver_is_verified_under_the_services_name_and_gets_the_newest_token(tmp_path):
    async with (
        Proxy(AUTHORITY) as entry,
        Proxy(AUTHORITY, names=["kubernetes.default.svc"]) as replica,
        Proxy(AUTHORITY) as stranger,
    ):
        for proxy in (entry, replica):
            proxy.inject(reply(404), times=None)
        config = yaml.safe_load(AUTHORITY.kubeconfig(entry.url))
        config["users"][0]["user"] = {"tokenFile": "token"}
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        (tmp_path / "token").write_text("first")
        credentials = await load_credentials(tmp_path / "config")
        async with connect(credentials) as ours:
            guest = await guest_of(Reader(ours, "kube-system"), STATIC, {})
            (tmp_path / "token").write_text("second")
            credentials.expire()
            async with connect(guest.credentials, guest.options) as client:
                await client.find(NAMESPACES, None, "default")
                await client.at(replica.url).find(NAMESPACES, None, "default")
                with pytest.raises(TransportError, match="certificate"):
                    await client.at(stranger.url).find(NAMESPACES, None, "default")
            assert (await guest_of(Reader(ours, "kube-system"), STATIC, {})).digest == guest.digest
            with pytest.raises(Blocked, match="move it to kube-system"):
                await guest_of(Reader(ours, "tenant"), STATIC, {})
    assert [seen.headers["Authorization"] for seen in replica.requests] == ["Bearer second"]
