"""Wraps the output of a serializer such as pickle in JSON that is safe to read and to show."""

from base64 import b64decode, b64encode
from collections.abc import Collection
from typing import Any

from kombu import serialization

#: A serialized value, with the keys `content_type`, `content_encoding` and `data` (in base64).
#: These dicts are stored in the database, so never rename the keys.
Packed = dict[str, str]


def pack(value: object, serializer: str) -> Packed:
    content_type, encoding, data = serialization.dumps(value, serializer)
    raw = data.encode(encoding) if isinstance(data, str) else data
    return {
        "content_type": content_type,
        "content_encoding": encoding,
        "data": b64encode(raw).decode(),
    }


def unpack(packed: Packed, accepted: Collection[str] | None) -> Any:
    """Decode a value. Pickle runs code, so pass only what a Celery caller or task has packed."""
    accept = serialization.prepare_accept_content(accepted)
    kind = packed["content_type"], packed["content_encoding"]
    return serialization.loads(b64decode(packed["data"]), *kind, accept=accept)


def is_packed(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"content_type", "content_encoding", "data"}


def is_accepted(serializer: str, accepted: Collection[str]) -> bool:
    content_type = serialization.registry.name_to_type.get(serializer)
    return content_type is not None and bool({serializer, content_type} & set(accepted))
