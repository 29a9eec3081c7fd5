"""Keeps the recent start times under a rate limit, and works out how many more jobs may start.

A job counts against the rate from the moment that the limit makes it claimable. It stops counting
one period of the rate (a minute, for "10 a minute") after it has started.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from datetime import datetime

from ...declare.limits import Rate
from ...models import LimitKey
from ..jobs.lifecycle import START_WITHIN

#: For each ready or claimed job under a limit, its id and `started_at` (None if it has not begun).
Active = Mapping[str, datetime | None]
#: Times are compared with this margin, since a JSON column may lose a Unix time's last digit.
_ROUNDING = 1e-5


class Window:
    """Works out `room`, the number of further jobs that the rate allows at `now`.

    It also updates `row`, but does not save it. Rewriting a long `row.starts` is costly, so new
    start times are collected in `row.admitted`, and moved to `row.starts` only now and then.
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
    """Remove from `row` the start times recorded for jobs that did not in fact start.

    Returns the ids of those jobs that the rate still allows to start.
    """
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
        # The rate has no start on record for this job, so the job may start only if there is room
        # for one more.
        elif len(starts) + len(undecided) + len(kept) < rate.starts:
            kept.append(id)
    row.starts, row.admitted = starts, undecided + kept
    return set(kept)
