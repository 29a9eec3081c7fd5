import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from datetime import time as time_of_day
from typing import Any

from django.core.management.base import OutputWrapper

from ...reports import words


@dataclass(frozen=True)
class Answer:
    #: `--json` prints this instead of `lines`.
    data: Any
    lines: Iterable[str]
    #: False makes the exit status 1.
    ok: bool = True


def as_json(value: object) -> object:
    if isinstance(value, date | time_of_day):
        return value.isoformat()
    return value.total_seconds() if isinstance(value, timedelta) else str(value)


def printable(line: str) -> str:
    """Escape control characters, so that text from a job cannot send commands to the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def counted_rows(count: int) -> str:
    return f"{words.count(count)} row{'s' * (count != 1)}"


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return words.stamp(value)
    return "-" if value is None or value == "" else printable(str(value))


def table(headings: Sequence[str], rows: Iterable[Iterable[object]], empty: str = "") -> list[str]:
    if not (body := [[*map(_cell, row)] for row in rows]):
        return [empty] if empty else []
    cells = [[each.upper() for each in headings], *body] if headings else body
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def with_progress(counts: Iterable[int], total: int | None, to: OutputWrapper) -> Iterator[int]:
    """Yield the counts, and draw a progress bar on a terminal. With no total, the bar loops."""
    if not to.isatty():
        yield from counts
        return
    done, began, width = 0, time.monotonic(), 30
    try:
        for step, count in enumerate(counts, 1):
            done += count
            filled = min(width, width * done // total) if total else step % width
            share = words.count(done) + (f"/{words.count(total)}" if total else "")
            took = words.span(time.monotonic() - began)
            to.write(f"\r[{'#' * filled:{width}}] {share} in {took}\x1b[K", str, ending="")
            to.flush()
            yield count
    finally:
        to.write("\r\x1b[K", str, ending="")
