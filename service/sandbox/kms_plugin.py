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
    def __init__(self, vault: Path, keys: Sequence[str]) -> None:
        self._vault = vault
        self._keys = keys

    def v2_status(self, request: Any) -> Reply:
        self._permit(self._keys[0], "Status")
        return {"version": b"v2", "healthz": b"ok", "key_id": self._key_id()}

    def v2_encrypt(self, request: Any) -> Reply:
        ciphertext, key_id = self._encrypt(request.plaintext)
        return {"ciphertext": ciphertext, "key_id": key_id}

    def v2_decrypt(self, request: Any) -> Reply:
        return {"plaintext": self._decrypt(request.ciphertext, request.key_id)}

    def v1beta1_version(self, request: Any) -> Reply:
        self._permit(self._keys[0], "Status")
        return {"version": b"v1beta1", "runtime_name": b"planekeeper-sandbox", "runtime_version": b"1"}

    def v1beta1_encrypt(self, request: Any) -> Reply:
        # Version 1 has no field for the key_id, so the ciphertext carries it.
        ciphertext, key_id = self._encrypt(request.plain)
        return {"cipher": key_id + b"\0" + ciphertext}

    def v1beta1_decrypt(self, request: Any) -> Reply:
        key_id, _, ciphertext = request.cipher.partition(b"\0")
        return {"plain": self._decrypt(ciphertext, key_id)}

    def _encrypt(self, plaintext: bytes) -> tuple[bytes, bytes]:
        self._permit(self._keys[0], "Encrypt")
        key_id, nonce = self._key_id(), os.urandom(NONCE_SIZE)
        return nonce + _cipher(key_id).encrypt(nonce, plaintext, None), key_id

    def _decrypt(self, ciphertext: bytes, key_id: bytes) -> bytes:
        if (key := key_id.decode().rpartition("#")[0]) not in self._keys:
            raise LookupError(f"this plugin holds {', '.join(self._keys)}, not {key_id.decode()}")
        self._permit(key, "Decrypt")
        return _cipher(key_id).decrypt(ciphertext[:NONCE_SIZE], ciphertext[NONCE_SIZE:], None)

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
        except (LookupError, InvalidTag) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error) or "the ciphertext is damaged")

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
    serve(Path(sys.argv[1]), Plugin(Path(sys.argv[2]), sys.argv[3:]))
