"""The fields that we use of Kubernetes' protobuf messages. On the wire, a map is a repeated `Entry`."""

from service.etcd.messages import declare

TYPES = declare(
    {
        "Entry": {"key": (1, "string"), "value": (2, "bytes")},
        # What an apiserver stores.
        "Unknown": {"type": (1, "TypeMeta"), "raw": (2, "bytes")},
        "TypeMeta": {"api_version": (1, "string"), "kind": (2, "string")},
        "ObjectMeta": {
            "name": (1, "string"),
            "namespace": (3, "string"),
            "labels": (11, "repeated Entry"),
            "annotations": (12, "repeated Entry"),
        },
        "Secret": {
            "metadata": (1, "ObjectMeta"),
            "data": (2, "repeated Entry"),
            "type": (3, "string"),
            "immutable": (5, "bool"),
        },
        "ConfigMap": {
            "metadata": (1, "ObjectMeta"),
            "data": (2, "repeated Entry"),
            "binary_data": (3, "repeated Entry"),
            "immutable": (4, "bool"),
        },
        "EncryptedObject": {
            "data": (1, "bytes"),
            "key_id": (2, "string"),
            "source": (3, "bytes"),
            "annotations": (4, "repeated Entry"),
            "source_type": (5, "int32"),
        },
        # What it asks a KMS plugin.
        "DecryptRequestV1": {"version": (1, "string"), "ciphertext": (2, "bytes")},
        "DecryptRequestV2": {
            "ciphertext": (1, "bytes"),
            "uid": (2, "string"),
            "key_id": (3, "string"),
            "annotations": (4, "repeated Entry"),
        },
        "DecryptResponse": {"plaintext": (1, "bytes")},
    }
)
