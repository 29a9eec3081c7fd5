"""Formats tracebacks as Python does, with a cache, since many jobs may fail in the same place."""

import traceback
from types import TracebackType
from typing import Any

_MOST_KEPT = 256


class _Frames(traceback.StackSummary):
    def format(self, **options: Any) -> list[Any]:
        return list(self)


_known: dict[tuple[Any, ...], _Frames] = {}


def text_of(error: BaseException) -> str:
    whole = traceback.TracebackException.from_exception(error, limit=0, compact=True)
    parts: list[tuple[Any, Any]] = [(whole, error)]
    for part, raised in parts:
        if part is not None:
            part.stack = _frames(raised.__traceback__)
            parts += [(part.__cause__, raised.__cause__), (part.__context__, raised.__context__)]
            if part.exceptions:
                parts += zip(part.exceptions, raised.exceptions, strict=True)
    return "".join(whole.format())


def _frames(first: TracebackType | None) -> _Frames:
    places, each = [], first
    while each:
        code = each.tb_frame.f_code
        places.append((code, code.co_filename, each.tb_lasti, each.tb_lineno))
        each = each.tb_next
    if (frames := _known.get(key := tuple(places))) is None:
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        lines: list[Any] = traceback.format_tb(first)
        frames = _known[key] = _Frames(lines)
    return frames
