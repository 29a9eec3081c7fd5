"""Turns a cron expression into instants. croniter finds the dates; zones are resolved here."""

import math
import re
import reprlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from croniter import croniter

from ..common import values
from ..exceptions import InvalidSchedule
from .dialect import Expression, parse

DAY = timedelta(days=1)
#: Some firing times, given as a base Unix time and ascending offsets from it in seconds.
Stretch = tuple[int, Sequence[int]]
_ABBREVIATED = {
    abbreviation: places
    for abbreviations, places in {
        "PST PDT PT": "America/Los_Angeles",
        "MDT MT": "America/Denver",
        "CDT CT": "America/Chicago",
        "CST": "America/Chicago Asia/Shanghai",
        "EDT ET": "America/New_York",
        "BST": "Europe/London",
        "CEST": "Europe/Berlin",
        "MSK": "Europe/Moscow",
        "IST": "Asia/Kolkata Europe/Dublin Asia/Jerusalem",
        "JST": "Asia/Tokyo",
        "KST": "Asia/Seoul",
        "AEST AEDT": "Australia/Sydney",
    }.items()
    for abbreviation in abbreviations.split()
}


class CronTrigger:
    """Finds the instants of a cron expression in a time zone."""

    def __init__(self, expression: str, time_zone: str | tzinfo = "UTC") -> None:
        self._calendar = Calendar(expression, time_zone)
        self.expression, self.time_zone = self._calendar.expression, str(self._calendar.zone)

    def __repr__(self) -> str:
        return f"CronTrigger({self.expression!r}, time_zone={self.time_zone!r})"

    def next_after(self, instant: datetime) -> datetime:
        """Return the first instant strictly after `instant`, in UTC."""
        if not isinstance(instant, datetime) or instant.utcoffset() is None:
            raise InvalidSchedule(f"next_after() needs an aware datetime, not {instant!r}")
        return self._calendar.next_after(instant)


class Calendar:
    """Does the work of the public `CronTrigger`, and also counts instants for the scheduler."""

    def __init__(self, expression: str, time_zone: str | tzinfo) -> None:
        self._parsed = parse(expression)
        self.zone = zone(time_zone)
        self.expression = " ".join(expression.split())

    def next_after(self, instant: datetime) -> datetime:
        base, offsets, first = next(self._after(instant))
        return datetime.fromtimestamp(base + offsets[first], UTC)

    def between(self, after: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        """Count the firing times in (after, until], and also return the newest `keep` of them."""
        count = 0
        newest: deque[int] = deque(maxlen=keep)
        for base, offsets, first in self._after(after):
            end = max(first, bisect_right(offsets, _unix(until) - base))
            count += end - first
            newest.extend(base + each for each in offsets[max(first, end - keep) : end])
            if end < len(offsets):
                break
        return count, [datetime.fromtimestamp(each, UTC) for each in newest]

    def _after(self, instant: datetime) -> Iterator[tuple[int, Sequence[int], int]]:
        """Yield the firing times that come after `instant`, one day at a time.

        Each item has a base Unix time, the day's firing times as offsets from it in seconds, and
        the index of the first offset that is after `instant`.
        """
        after = _unix(instant)
        # Start some days early, since a clock change can push a firing time into the next day.
        day = instant.astimezone(self.zone).date() - 3 * DAY
        while True:
            day = _next_date(self._parsed.dates, day)
            base, offsets = _instants_on(self._parsed, self.zone, day)
            # Around a clock change, the instants of two dates may interleave, so merge them.
            while not _steady(self.zone, day) and _next_date(self._parsed.dates, day) == day + DAY:
                day += DAY
                other, more = _instants_on(self._parsed, self.zone, day)
                offsets = sorted({*offsets, *(other - base + each for each in more)})
            if (first := bisect_right(offsets, after - base)) < len(offsets):
                yield base, offsets, first


def zone(name: object) -> tzinfo:
    if name is UTC or isinstance(name, ZoneInfo):
        name = str(name)
    if not isinstance(name, str):
        raise InvalidSchedule(f"time_zone must be a name like 'Europe/Berlin', not {name!r}")
    spelled = name.strip().lower()
    if spelled == "utc":
        return UTC  # UTC works even on a system without zone data.
    if spelled not in _zones():
        hint = _zone_hint(name)
        if not _zones():
            hint = "; this system has no zone data, so install the tzdata package"
        raise InvalidSchedule(f"unknown time_zone {reprlib.repr(name)}{hint}")
    return ZoneInfo(_zones()[spelled])


def _zone_hint(typed: str) -> str:
    """Return the hint for the error message about an unknown time zone.

    An abbreviation or a UTC offset gets specific advice, and not a zone with a similar spelling.
    """
    spelled = typed.strip().upper()
    if offset := re.fullmatch(r"(?:UTC|GMT)? ?([+-])(\d\d?)(?::?(\d\d))?", spelled):
        fixed = f"Etc/GMT{'-' if offset[1] == '+' else '+'}{int(offset[2])}"
        hint = "; name a place, such as 'Europe/Istanbul', to follow its clocks"
        if fixed.lower() in _zones() and not int(offset[3] or 0):
            hint += f", or say {fixed!r} for that fixed offset (the sign is reversed)"
        return hint
    cities = [name for key, name in _zones().items() if key.endswith(f"/{spelled.lower()}")]
    if re.fullmatch("[A-Z]{2,5}", spelled) and not cities:
        places = " or ".join(map(repr, _ABBREVIATED.get(spelled, "Europe/Berlin").split()))
        if spelled in _ABBREVIATED or sorted(spelled) != sorted("UTC"):
            return f"; an abbreviation names no zone, so name a place, such as {places}"
    return values.suggestion(min(cities, key=len, default=typed), _zones().values())


@cache
def _zones() -> dict[str, str]:
    # "localtime" is left out: it is the host's own zone, on which replicas could disagree.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def _unix(instant: datetime) -> int:
    return math.floor(instant.replace(microsecond=0).timestamp())


@lru_cache(maxsize=16_384)
def _next_date(dates: tuple[tuple[str, str, str], ...], after: date) -> date:
    return min(
        croniter(
            f"0 0 {day} {month} {weekday}",
            datetime.combine(after, time()),
            day_or=False,
            max_years_between_matches=100,
        )
        .get_next(datetime)
        .date()
        for day, month, weekday in dates
    )


def _steady(zone: tzinfo, day: date) -> bool:
    edges = [time(fold=0), time(fold=1), time(23, 59, 59, fold=0), time(23, 59, 59, fold=1)]
    return len({datetime.combine(day, edge, zone).utcoffset() for edge in edges}) == 1


@lru_cache(maxsize=1024)
def _times(hours: Sequence[int], minutes: Sequence[int], seconds: Sequence[int]) -> list[int]:
    return [h * 3600 + m * 60 + s for h in hours for m in minutes for s in seconds]


def _instants_on(parsed: Expression, zone: tzinfo, day: date) -> Stretch:
    if _steady(zone, day):
        midnight = _unix(datetime.combine(day, time(), zone))
        return midnight, _times(parsed.hours, parsed.minutes, parsed.seconds)
    return _instants_around_transition(parsed, zone, day)


@lru_cache(maxsize=32)
def _instants_around_transition(parsed: Expression, zone: tzinfo, day: date) -> Stretch:
    real_time = len(parsed.hours) == 24
    minutes: set[int] = set()
    for hour in parsed.hours:
        for minute in parsed.minutes:
            # When the clocks go back and a time occurs twice, fold=0 gives the earlier one. When
            # they go forward and skip a time, fold=0 gives a time after the gap.
            first, second = (
                _unix(datetime.combine(day, time(hour, minute, fold=fold), zone)) for fold in (0, 1)
            )
            if not real_time:
                minutes.add(first)
            elif first <= second:
                minutes.update((first, second))
    return 0, sorted(minute + second for minute in minutes for second in parsed.seconds)
