"""Asks KMS plugins to unwrap data keys. It blocks, and dials nothing but Unix sockets."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from service.decryption.decrypter import PluginFailed
from service.decryption.envelopes import WrappedKey
from service.decryption.messages import TYPES
from service.etcd.rpc import grpc

TIMEOUT = 10.0
_ATTEMPTS = 3
_REMEMBERED = 256  # under KMS v2, one key serves every value that an apiserver wrote in its lifetime
_MAX_DETAILS = 200
_SILENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
# By default the authority is the socket's path, which some servers refuse as malformed.
_OPTIONS = (("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0))


class Plugins:
    def __init__(self, stack: ExitStack) -> None:
        self.silent: dict[str, str] = {}  # by endpoint, why it is asked no more
        self._refusals: dict[tuple[str, str, grpc.StatusCode], str] = {}
        self._channel = functools.cache(
            lambda target: stack.enter_context(grpc.insecure_channel(target, _OPTIONS))
        )
        self._answer = functools.lru_cache(_REMEMBERED)(self._ask)

    def unwrap(self, endpoint: str, key: WrappedKey) -> bytes:
        """Raises `PluginFailed`."""
        answer = self._answer(endpoint, key)
        if isinstance(answer, str):
            raise PluginFailed(answer)
        return answer

    def _ask(self, endpoint: str, key: WrappedKey) -> bytes | str:
        """The key, or why not."""
        if not endpoint.startswith("unix:///"):
            return "its endpoint is not a unix:/// socket; pass one with --kms"
        if endpoint in self.silent:
            return self.silent[endpoint]
        method, request = _request(key)
        channel = self._channel(endpoint.replace("unix:///@", "unix-abstract:", 1))
        call: grpc.UnaryUnaryMultiCallable[bytes, Any] = channel.unary_unary(
            method, None, TYPES["DecryptResponse"].FromString
        )
        for _ in range(_ATTEMPTS):
            try:
                return bytes(call(request, timeout=TIMEOUT).plaintext)
            except grpc.RpcError as error:
                if error.code() not in _SILENT:
                    # Only the first is quoted: with a request's id in each, no two would be counted together.
                    said = f"its plugin on {endpoint} refused: {(error.details() or '')[:_MAX_DETAILS]}"
                    return self._refusals.setdefault((endpoint, key.key_id, error.code()), said)
        why = f"no plugin answers on {endpoint}; start it, or pass its socket with --kms"
        return self.silent.setdefault(endpoint, why)


@contextmanager
def connect() -> Iterator[Plugins]:
    """Dials each plugin when a value first needs it."""
    with ExitStack() as stack:
        yield Plugins(stack)


def _request(key: WrappedKey) -> tuple[str, bytes]:
    if key.version == "v1":
        request = TYPES["DecryptRequestV1"](version="v1beta1", ciphertext=key.ciphertext)
        return "/v1beta1.KeyManagementService/Decrypt", request.SerializeToString()
    request = TYPES["DecryptRequestV2"](
        ciphertext=key.ciphertext,
        uid=str(uuid.uuid4()),
        key_id=key.key_id,
        annotations=[{"key": name, "value": value} for name, value in key.annotations],
    )
    return "/v2.KeyManagementService/Decrypt", request.SerializeToString()
