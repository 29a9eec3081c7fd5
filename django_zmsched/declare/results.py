"""A handler's result, to text and back, as its return annotation says."""

import json
from contextlib import suppress
from typing import Any

from .. import payloads
from ..exceptions import InvalidPayload
from . import shapes
from .handlers import Handler

_TYPED = f'{{"{payloads.TAG}":["typed",'
_MISSING = f'{{"{payloads.TAG}":["missing",'


def dump(handler: Handler, value: object) -> str:
    """Return the result as JSON in ASCII, or raise `InvalidPayload` with the cause."""
    with suppress(InvalidPayload):
        return payloads.escaped(payloads.encode(value, "the result"))
    hints = {"result": handler.returns}
    text = payloads.encode(shapes.dump_all(hints, {"result": value})["result"], "the result")
    return payloads.escaped(f"{_TYPED}{text}]}}")


def load(handler: Handler | None, text: str | None) -> Any:
    """Read a stored result. Without a handler, one that needs its annotation stays plain."""
    if text is None:
        return None
    plain = payloads.decode(text)
    if handler is None or not text.startswith(_TYPED):
        return plain
    return shapes.load_all({"result": handler.returns}, {"result": plain}, strict=True)["result"]


def missing(why: str) -> str:
    """Return the text to store in place of a result. Reading it raises, with `why`."""
    return f"{_MISSING}{json.dumps(why)}]}}"


def why_missing(text: str | None) -> str | None:
    """Return what `missing` was given, or None if the text is a result."""
    if text is None or not text.startswith(_MISSING):
        return None
    why: str = json.loads(text)[payloads.TAG][1]
    return why
