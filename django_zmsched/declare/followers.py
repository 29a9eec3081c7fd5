"""Keeps a prepared job as text until it is enqueued: a batch's callback, or a clean-up."""

import json
import math
from collections.abc import Callable

from .. import encryption, payloads
from ..common import values
from .prepared import Prepared
from .stored_options import StoredOptions

_KEPT = (
    *("name", "payload_json", "queue", "priority", "due_at", "delay"),
    *("correlation_id", "fair_key", "limit_key", "limit_keys_json"),
)


def checked(value: object, what: str) -> Prepared:
    if not isinstance(value, Prepared):
        raise values.refuse(what, "the result of a job's prepare()", value)
    if key := value.key:
        raise values.refuse(what, "a job without a key, or another job could swallow it", key)
    return value


def encode(prepared: Prepared) -> str:
    kept = {field: getattr(prepared, field) for field in _KEPT}
    kept["options"] = prepared.options.as_dict()
    # The metadata stays JSON text, so that enqueueing the job need not decode users' values.
    metadata = payloads.encode(prepared.metadata, "metadata", math.inf)
    kept |= {"id": prepared.hex_id, "metadata_json": metadata}
    text = payloads.encode(kept, "callback", math.inf)
    return encrypted(text) if prepared.encrypted else text


def encrypted(text: str, how: Callable[[str], str] = encryption.encrypt) -> str:
    """Encrypt a kept job's payload and metadata. They go into its row as they are, with no key."""
    kept = json.loads(text)
    secret = {each: how(kept[each]) for each in ("payload_json", "metadata_json")}
    return text if secret.items() <= kept.items() else json.dumps(kept | secret)


def decode(text: str) -> tuple[Prepared, str]:
    """Return the job without its metadata, and the metadata as JSON."""
    kept = payloads.decode(text)
    # Earlier releases kept fewer fields.
    prepared = Prepared(**{field: kept[field] for field in _KEPT if field in kept})
    prepared.options, prepared.hex_id = StoredOptions.from_dict(kept["options"]), kept.get("id")
    return prepared, kept["metadata_json"]
