"""A KMS v1 and v2 plugin with local keys: `python kms_plugin.py SOCKET VAULT_DIRECTORY KEY...`.

The first key encrypts and all of them decrypt. A key's material follows from its name and version alone, so
this protects nothing: it exists so that the wrong key fails as it would with a real KMS.

It is run by path, once per sidecar, and so imports as little as it can.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

NONCE_SIZE = 12


class Plugin:
    def __init__(self, vault: Path, keys: Sequence[str]) -> None:
        self._vault = vault
        self._keys = keys

    def status(self, request: dict[int, bytes]) -> list[bytes]:
        self._permit(self._keys[0], "Status")
        return [b"v2", b"ok", self._key_id()]

    def encrypt(self, request: dict[int, bytes]) -> list[bytes]:
        self._permit(self._keys[0], "Encrypt")
        key_id, nonce = self._key_id(), os.urandom(NONCE_SIZE)
        return [nonce + _cipher(key_id).encrypt(nonce, request[1], None), key_id]

    def decrypt(self, request: dict[int, bytes]) -> list[bytes]:
        ciphertext, key_id = request[1], request[3]
        if (key := key_id.decode().rpartition("#")[0]) not in self._keys:
            raise LookupError(f"this plugin holds {', '.join(self._keys)}, not {key_id.decode()}")
        self._permit(key, "Decrypt")
        return [_cipher(key_id).decrypt(ciphertext[:NONCE_SIZE], ciphertext[NONCE_SIZE:], None)]

    def version_v1(self, request: dict[int, bytes]) -> list[bytes]:
        self._permit(self._keys[0], "Status")
        return [b"v1beta1", b"planekeeper-sandbox", b"1"]

    def encrypt_v1(self, request: dict[int, bytes]) -> list[bytes]:
        # Version 1 has no field for the key_id, so the ciphertext carries it.
        ciphertext, key_id = self.encrypt({1: request[2]})
        return [key_id + b"\0" + ciphertext]

    def decrypt_v1(self, request: dict[int, bytes]) -> list[bytes]:
        key_id, _, ciphertext = request[2].partition(b"\0")
        return self.decrypt({1: ciphertext, 3: key_id})

    def _permit(self, key: str, call: str) -> None:
        refusal = self._record(key).with_suffix(f".{call}")
        if refusal.exists() and (message := refusal.read_text()):
            raise PermissionError(message)

    def _record(self, key: str) -> Path:
        return self._vault / hashlib.sha256(key.encode()).hexdigest()

    def _key_id(self) -> bytes:
        version = self._record(self._keys[0])
        return f"{self._keys[0]}#{version.read_text() if version.exists() else 1}".encode()


def _cipher(key_id: bytes) -> AESGCM:
    return AESGCM(hashlib.sha256(b"planekeeper sandbox " + key_id).digest())


# Every field of the KMS messages is length-delimited, which leaves very little of protobuf to implement.
def _decode(message: bytes) -> dict[int, bytes]:
    fields, position = {}, 0
    while position < len(message):
        number, length, shift = message[position] >> 3, 0, 0
        while True:
            position += 1
            length |= (message[position] & 0x7F) << shift
            shift += 7
            if message[position] < 0x80:
                break
        fields[number] = message[position + 1 : position + 1 + length]
        position += 1 + length
    return fields


def _encode(fields: list[bytes]) -> bytes:
    message = bytearray()
    for number, value in enumerate(fields, start=1):
        message.append(number << 3 | 2)
        length = len(value)
        while length >= 0x80:
            message.append(length & 0x7F | 0x80)
            length >>= 7
        message.append(length)
        message += value
    return bytes(message)


def _handler(
    method: Callable[[dict[int, bytes]], list[bytes]],
) -> "grpc.RpcMethodHandler[dict[int, bytes], list[bytes]]":
    def call(request: dict[int, bytes], context: grpc.ServicerContext) -> list[bytes]:
        try:
            return method(request)
        except PermissionError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except (LookupError, InvalidTag) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error) or "the ciphertext is damaged")

    return grpc.unary_unary_rpc_method_handler(call, _decode, _encode)


def serve(socket: Path, plugin: Plugin) -> None:
    apis = {
        "v1beta1": {"Version": plugin.version_v1, "Encrypt": plugin.encrypt_v1, "Decrypt": plugin.decrypt_v1},
        "v2": {"Status": plugin.status, "Encrypt": plugin.encrypt, "Decrypt": plugin.decrypt},
    }
    services = [
        grpc.method_handlers_generic_handler(
            f"{api}.KeyManagementService", {name: _handler(method) for name, method in methods.items()}
        )
        for api, methods in apis.items()
    ]
    server = grpc.server(ThreadPoolExecutor(4), services)
    # A socket's path is limited to 107 bytes, which a pod's folder can exceed.
    os.chdir(socket.parent)
    server.add_insecure_port(f"unix:{socket.name}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), Plugin(Path(sys.argv[2]), sys.argv[3:]))
