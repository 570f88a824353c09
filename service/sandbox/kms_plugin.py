"""A KMS v1 and v2 plugin with local keys: `python kms_plugin.py [--bare-key-id] SOCKET VAULT KEY...`.

The first key encrypts and all of them decrypt. A key's material follows from its name and version alone, so
this protects nothing: it exists so that the wrong key fails as it would with a real KMS. The key_id is
`KEY#VERSION`, or with `--bare-key-id` the version alone. VAULT is the directory of versions and refusals.

It is run by path, once per sidecar, and so imports as little as it can.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

NONCE_SIZE = 12

# By API and method: the fields of its request and of its response, numbered from 1. On the wire a string is
# no different from bytes.
_METHODS = {
    "v1beta1": {
        "Version": ("version", "version runtime_name runtime_version"),
        "Encrypt": ("version plain", "cipher"),
        "Decrypt": ("version cipher", "plain"),
    },
    "v2": {
        "Status": ("", "version healthz key_id"),
        "Encrypt": ("plaintext uid", "ciphertext key_id"),
        "Decrypt": ("ciphertext uid key_id", "plaintext"),
    },
}

Reply = dict[str, bytes]


class Plugin:
    def __init__(self, vault: Path, keys: Sequence[str], *, bare_key_id: bool = False) -> None:
        self._vault = vault
        self._keys = keys
        self._bare_key_id = bare_key_id

    def v2_status(self, request: Any) -> Reply:
        version = self._version()
        self._permit(self._keys[0], version, "Status")
        return {"version": b"v2", "healthz": b"ok", "key_id": self._key_id(version)}

    def v2_encrypt(self, request: Any) -> Reply:
        ciphertext, key_id = self._encrypt(request.plaintext)
        return {"ciphertext": ciphertext, "key_id": key_id}

    def v2_decrypt(self, request: Any) -> Reply:
        return {"plaintext": self._decrypt(request.ciphertext, request.key_id)}

    def v1beta1_version(self, request: Any) -> Reply:
        self._permit(self._keys[0], self._version(), "Status")
        return {"version": b"v1beta1", "runtime_name": b"planekeeper-sandbox", "runtime_version": b"1"}

    def v1beta1_encrypt(self, request: Any) -> Reply:
        # Version 1 has no field for the key_id, so the ciphertext carries it.
        ciphertext, key_id = self._encrypt(request.plain)
        return {"cipher": key_id + b"\0" + ciphertext}

    def v1beta1_decrypt(self, request: Any) -> Reply:
        key_id, _, ciphertext = request.cipher.partition(b"\0")
        return {"plain": self._decrypt(ciphertext, key_id)}

    def _encrypt(self, plaintext: bytes) -> tuple[bytes, bytes]:
        key, version, nonce = self._keys[0], self._version(), os.urandom(NONCE_SIZE)
        self._permit(key, version, "Encrypt")
        return nonce + _cipher(key, version).encrypt(nonce, plaintext, None), self._key_id(version)

    def _decrypt(self, ciphertext: bytes, key_id: bytes) -> bytes:
        """The key_id gives only the version. Whether a key fits is up to its material."""
        version = key_id.decode().rpartition("#")[2]
        for key in self._keys:
            with suppress(InvalidTag):
                plaintext = _cipher(key, version).decrypt(
                    ciphertext[:NONCE_SIZE], ciphertext[NONCE_SIZE:], None
                )
                self._permit(key, version, "Decrypt")
                return plaintext
        raise LookupError(f"this plugin holds {', '.join(self._keys)}, which cannot decrypt this ciphertext")

    def _permit(self, key: str, version: str, call: str) -> None:
        for suffix in (f".{call}", f".{call}-{version}"):
            refusal = self._record(key).with_suffix(suffix)
            if refusal.exists() and (message := refusal.read_text()):
                raise PermissionError(message)

    def _record(self, key: str) -> Path:
        return self._vault / hashlib.sha256(key.encode()).hexdigest()

    def _version(self) -> str:
        record = self._record(self._keys[0])
        return record.read_text() if record.exists() else "1"

    def _key_id(self, version: str) -> bytes:
        return (version if self._bare_key_id else f"{self._keys[0]}#{version}").encode()


def _cipher(key: str, version: str) -> AESGCM:
    return AESGCM(hashlib.sha256(f"planekeeper sandbox {key}#{version}".encode()).digest())


def _message(fields: str) -> Any:
    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="kms.proto", syntax="proto3"),
        descriptor_pb2.FieldDescriptorProto,
    )
    message = file.message_type.add(name="Message")
    for number, name in enumerate(fields.split(), start=1):
        message.field.add(name=name, number=number, type=kinds.TYPE_BYTES, label=kinds.LABEL_OPTIONAL)
    declared = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(declared.message_types_by_name["Message"])


def _handler(
    method: Callable[[Any], Reply], request: Any, response: Any
) -> "grpc.RpcMethodHandler[Any, Any]":
    def call(asked: Any, context: grpc.ServicerContext) -> Any:
        try:
            return response(**method(asked))
        except PermissionError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except LookupError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    return grpc.unary_unary_rpc_method_handler(call, request.FromString, response.SerializeToString)


def serve(socket: Path, plugin: Plugin) -> None:
    services = [
        grpc.method_handlers_generic_handler(
            f"{api}.KeyManagementService",
            {
                name: _handler(getattr(plugin, f"{api}_{name.lower()}"), *map(_message, fields))
                for name, fields in methods.items()
            },
        )
        for api, methods in _METHODS.items()
    ]
    server = grpc.server(ThreadPoolExecutor(4), services)
    # A socket's path is limited to 107 bytes, which a pod's folder can exceed.
    os.chdir(socket.parent)
    server.add_insecure_port(f"unix:{socket.name}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    bare = sys.argv[1] == "--bare-key-id"
    socket, vault, *keys = sys.argv[2:] if bare else sys.argv[1:]
    serve(Path(socket), Plugin(Path(vault), keys, bare_key_id=bare))
