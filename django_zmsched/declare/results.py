"""Turns a handler's result into text and back, following its return annotation."""

import json
from typing import Any

from .. import payloads
from . import hints, roundtrip
from .handlers import Handler

_OPENING = f'{{"{payloads.TAG}":['
_TYPED = f'{_OPENING}"typed",'
_MISSING = f'{_OPENING}"missing",'
_WHAT = "the result"


def dump(handler: Handler, value: object) -> str:
    """Return the result as JSON in ASCII, or raise `InvalidPayload` with the cause."""
    if handler.is_adapted or not hints.need(handler.returns):
        text = payloads.encode(value, _WHAT)
    else:
        text, is_typed = roundtrip.encode_one(value, handler.returns, _WHAT)
        if is_typed:
            text = f"{_TYPED}{text.removeprefix('[')}}}"
    return payloads.escaped(text)


def load(handler: Handler | None, text: str | None) -> Any:
    """Decode a stored result, converting it by the handler's return annotation if one is given."""
    if text is None:
        return None
    if handler is None or not is_typed(text):
        return payloads.decode(text)
    listed = f"[{text.removeprefix(_TYPED).removesuffix('}')}"
    return roundtrip.load_one(listed, handler.returns, _WHAT)


def missing(why: str) -> str:
    """Return a text to store in place of a result. Reading it raises `InvalidPayload(why)`."""
    return f"{_MISSING}{json.dumps(why)}]}}"


def unstorable(cause: str) -> str:
    return f"{_WHAT} could not be stored: {cause}"


def is_typed(text: str | None) -> bool:
    """Whether this stored result must be converted by its handler's return annotation."""
    return text is not None and text.startswith(_TYPED)


def why_missing(text: str | None) -> str | None:
    """If `text` is a placeholder made by `missing()`, return its reason. Otherwise return None."""
    if text is None or not text.startswith(_MISSING):
        return None
    why: str = json.loads(text)[payloads.TAG][1]
    return why


#: Placeholders for the result of a job that called `ctx.mark_done()` before returning. Stored rows
#: are compared with these texts, so never reword them.
PENDING = missing("the job is marked done, and its handler has yet to return")
NEVER_RETURNED = missing("its run ended after mark_done(), before the handler returned")
