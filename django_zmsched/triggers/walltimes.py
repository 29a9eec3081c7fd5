"""Turns days and wall times into instants, in the same way for cron expressions and for rules.

It works a day at a time, so the cost of counting instants does not grow with their number.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from ..exceptions import InvalidSchedule

DAY = timedelta(days=1)
HOUR_SECONDS, DAY_SECONDS = 3600, 86_400
#: The wall times of a day, as ascending seconds since midnight.
Times = tuple[int, ...] | range


class _Change(NamedTuple):
    """A clock change. It skips or repeats the wall times from `first` until before `end`."""

    first: int
    end: int
    #: The seconds by which the clocks go forward. It is negative if they go back.
    forward: int


class Calendar(ABC):
    """Finds and counts the instants of a schedule that fires at wall times in a zone."""

    expression: str
    zone: tzinfo

    @abstractmethod
    def _days(self, first: date) -> Iterator[tuple[date, Times]]:
        """Yield each day that has wall times, from `first` on, with those times."""

    def next_after(self, instant: datetime) -> datetime | None:
        for base, offsets, first in self._after(instant):
            return datetime.fromtimestamp(base + offsets[first], UTC)
        return None

    def between(self, after: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        """Count the firing times in (after, until], and also return the newest `keep` of them."""
        count, last = 0, unix(until)
        newest = deque[tuple[int, Sequence[int], int, int]](maxlen=keep)
        for base, offsets, first in self._after(after):
            if (end := bisect_right(offsets, last - base)) > first:
                count += end - first
                newest.append((base, offsets, first, end))
            if end < len(offsets):
                break
        kept: list[int] = []
        while newest and (wanted := keep - len(kept)):
            base, offsets, first, end = newest.pop()
            kept += (base + each for each in reversed(offsets[max(first, end - wanted) : end]))
        return count, [datetime.fromtimestamp(each, UTC) for each in reversed(kept)]

    def _after(self, instant: datetime) -> Iterator[tuple[int, Sequence[int], int]]:
        """Yield the firing times that come after `instant`, one day at a time.

        Each item has a base Unix time, the day's firing times as offsets from it in seconds, and
        the index of the first offset that is after `instant`.
        """
        after = unix(instant)
        # Start some days early, since a clock change can push a firing time into the next day.
        for base, offsets in self._stretches(instant.astimezone(self.zone).date() - 2 * DAY):
            if (first := bisect_right(offsets, after - base)) < len(offsets):
                yield base, offsets, first

    def _stretches(self, first: date) -> Iterator[tuple[int, Sequence[int]]]:
        # The instants of a day with a clock change may interleave with the next day's. So such a
        # day is held back until the next has been seen.
        held: tuple[int, Sequence[int]] | None = None
        for day, times in self._days(first):
            base, change = _midnight(self.zone, day)
            offsets: Sequence[int] = _across(change, times) if change else times
            if not offsets:
                continue
            if held and held[0] + held[1][-1] >= base + offsets[0]:
                offsets = sorted({*offsets, *(held[0] - base + each for each in held[1])})
            elif held:
                yield held
            held = (base, offsets) if change else None
            if not held:
                yield base, offsets
        if held:
            yield held


def unix(instant: datetime) -> int:
    return math.floor(instant.replace(microsecond=0).timestamp())


def aware(instant: object) -> datetime:
    """Check the argument of a public `next_after()`."""
    if not isinstance(instant, datetime) or instant.utcoffset() is None:
        raise InvalidSchedule(f"next_after() needs an aware datetime, not {instant!r}")
    return instant


@lru_cache(maxsize=1024)
def times_of(hours: Sequence[int], minutes: Sequence[int], seconds: Sequence[int]) -> Times:
    return tuple(h * HOUR_SECONDS + m * 60 + s for h in hours for m in minutes for s in seconds)


@lru_cache(maxsize=4096)
def _midnight(zone: tzinfo, day: date) -> tuple[int, _Change | None]:
    """Return the Unix time at which a day begins, and its clock change if it has one."""
    midnight = datetime.combine(day, time(), zone)
    before = midnight.utcoffset() or timedelta()
    after = datetime.combine(day, time(23, 59, 59, fold=1), zone).utcoffset() or timedelta()
    if before == after:
        return int(midnight.timestamp()), None

    def first_changed(fold: int) -> int:
        def has_changed(second: int) -> bool:
            return (midnight + timedelta(seconds=second)).replace(fold=fold).utcoffset() != before

        return bisect_left(range(DAY_SECONDS), True, key=has_changed)

    # A skipped or repeated time has the old offset with fold=0, and the new one with fold=1.
    change = _Change(first_changed(1), first_changed(0), int((after - before).total_seconds()))
    return int(midnight.timestamp()), change


@lru_cache(maxsize=32)
def _across(change: _Change, times: Times) -> Sequence[int]:
    """Return the real seconds after midnight at which wall times fire on the day of a change."""
    first, end = bisect_left(times, change.first), bisect_left(times, change.end)
    hours = {bisect_left(times, each) for each in range(0, DAY_SECONDS + 1, HOUR_SECONDS)}
    if len(hours) <= 24:
        # A skipped time moves forward by the gap, and a repeated one fires the first time.
        early, late = times[:end], times[end:]
    # With a time in each of the 24 hours, the schedule follows real time.
    elif change.forward > 0:
        early, late = times[:first], times[end:]
    else:
        early, late = times[:end], times[first:]
    return sorted({*early, *(each - change.forward for each in late)})
