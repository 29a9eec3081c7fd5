"""Keeps the recent starts of a limit's key, and works out how much room its rate has left.

A job takes room in the window from being let through until a window after its start.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from datetime import datetime

from ...declare.limits import Rate
from ...models import LimitKey
from ..jobs.lifecycle import START_WITHIN

#: Maps the id of each ready or claimed job to when it was claimed, or None if it has not begun.
Active = Mapping[str, datetime | None]
#: Times are compared with this margin, since a JSON column may lose a Unix time's last digit.
_ROUNDING = 1e-5


class Window:
    """A key's room under its rate at the Unix time `now`. Making one updates `row` in memory.

    A long `starts` is too costly to write for each start, so new ones gather in `admitted` first.
    """

    def __init__(self, row: LimitKey, rate: Rate, active: Active, now: float) -> None:
        self._rate, self._now = rate, now
        undecided, recent = [], []
        for each in row.admitted:
            if not isinstance(each, str):
                recent.append(each)
            elif each not in active:
                recent.append(now)
            elif (claimed_at := active[each]) and claimed_at.timestamp() + START_WITHIN <= now:
                recent.append(claimed_at.timestamp() + START_WITHIN)
            else:
                undecided.append(each)
        recent = self._inside(recent)
        self._starts = self._inside(row.starts) + recent
        self.room = rate.starts - len(self._starts) - len(undecided)
        self.rewrites_starts = len(row.starts) <= max(100, len(recent) ** 2)
        if self.rewrites_starts:
            row.starts, recent = self._starts, []
        row.admitted = recent + undecided

    def _inside(self, starts: list[float]) -> list[float]:
        return [start for start in starts if start + self._rate.seconds > self._now]

    def seconds_until_room(self) -> float:
        return min([*self._starts, self._now]) + self._rate.seconds - self._now


def take_back(row: LimitKey, rate: Rate, unstarted: Active, now: float) -> set[str]:
    """Undo the starts that `row` has counted for jobs that never began. Returns those with room."""
    undecided = [each for each in row.admitted if isinstance(each, str)]
    starts = [*row.starts, *(each for each in row.admitted if not isinstance(each, str))]
    starts = sorted(start for start in starts if start + rate.seconds > now)
    kept = []
    for id, claimed_at in unstarted.items():
        counted = claimed_at.timestamp() + START_WITHIN if claimed_at else math.inf
        place = bisect_left(starts, counted - _ROUNDING)
        if place < len(starts) and starts[place] <= counted + _ROUNDING:
            del starts[place]
            kept.append(id)
        # Once that start has left the window, another job may have been given its room.
        elif len(starts) + len(undecided) + len(kept) < rate.starts:
            kept.append(id)
    row.starts, row.admitted = starts, undecided + kept
    return set(kept)
