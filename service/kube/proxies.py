"""HTTPS_PROXY and NO_PROXY, read as kubectl reads them."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


def proxy_for(server: str) -> str | None:
    url, proxies = urlsplit(server), getproxies()
    proxy, host = proxies.get(url.scheme), url.hostname or ""
    if not proxy or host == "localhost" or proxy_bypass(url.netloc):
        return None
    # The standard library knows nothing of address ranges, and a pod reaches its apiserver by address.
    for exempt in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):
            if ip_address(host) in ip_network(exempt.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"
