"""Joins and splits the spans of an index that may hold live rows. It asks no database."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

#: The values of an index's leading columns, such as a queue, a job name and a priority.
Lane = tuple[Any, ...]
#: The least id. A span that begins with it has every row of its first instant.
ANY_ID = "00000000-0000-0000-0000-000000000000"
#: A new span joins the one before it if the gap is no wider than this.
_NEAR = timedelta(seconds=1)
#: A lane keeps only a few spans that are over this many seconds old. Younger ones are left apart,
#: since their rows will probably be gone in a moment.
_LASTING = 2.0
_WORTH_HALVING = timedelta(seconds=0.05)


class Span(NamedTuple):
    """The entries of a lane from the row (`first`, `id`) to the last row of the time `last`."""

    first: datetime
    id: str
    last: datetime
    #: The monotonic time of the look that found it.
    found_at: float


def joined(spans: Iterable[Span], now: float, most_lasting: int) -> list[Span]:
    """Return sorted spans that do not overlap, and that cover all of these."""
    kept: list[Span] = []
    for span in sorted(spans):
        if kept and _belong_together(kept[-1], span, now):
            kept[-1] = _both(kept[-1], span)
        else:
            kept.append(span)
    return _fewer(kept, now, most_lasting) if len(kept) > most_lasting else kept


def _belong_together(one: Span, following: Span, now: float) -> bool:
    gap = following.first - one.last
    return gap <= timedelta() or (gap <= _NEAR and following.found_at == now)


def _both(one: Span, following: Span) -> Span:
    found_at = min(one.found_at, following.found_at)
    return Span(one.first, one.id, max(one.last, following.last), found_at)


def _fewer(spans: list[Span], now: float, most: int) -> list[Span]:
    """Close the narrowest gaps between old spans, as each span costs a lookup at every look."""
    is_old = [now - span.found_at > _LASTING for span in spans]
    gaps = sorted(
        (spans[n].first - spans[n - 1].last, n)
        for n in range(1, len(spans))
        if is_old[n - 1] and is_old[n]
    )
    closed = {n for _, n in gaps[: max(0, sum(is_old) - most)]}
    kept: list[Span] = []
    for n, span in enumerate(spans):
        kept.append(_both(kept.pop(), span) if n in closed else span)
    return kept


def halve_if_stuck(before: list[Span], spans: list[Span]) -> list[Span]:
    """Cut the first wide span in two, if it still begins where it did `before`.

    Its first row then stays, perhaps locked, and every scan reads the dead entries that pile up
    behind it. Later looks trim each half, and so come to leave those entries out.
    """
    for n, span in enumerate(spans):
        if span.last - span.first > _WORTH_HALVING:
            if any(span[:2] == old[:2] for old in before):
                middle = span.first + (span.last - span.first) / 2
                rest = span._replace(first=middle + timedelta.resolution, id=ANY_ID)
                return [*spans[:n], span._replace(last=middle), rest, *spans[n + 1 :]]
            break
    return spans
