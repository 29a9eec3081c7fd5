"""Turns a cron expression into instants. croniter finds the dates; zones are named here."""

import re
import reprlib
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from croniter import croniter

from ..common import values
from ..exceptions import InvalidSchedule
from . import dialect, walltimes
from .walltimes import DAY, Calendar, Times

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
        dialect.parse_new(expression)
        self._calendar = Cron(expression, time_zone)
        self.expression, self.time_zone = self._calendar.expression, str(self._calendar.zone)

    def __repr__(self) -> str:
        return f"CronTrigger({self.expression!r}, time_zone={self.time_zone!r})"

    def next_after(self, instant: datetime) -> datetime:
        """Return the first instant strictly after `instant`, in UTC."""
        following = self._calendar.next_after(walltimes.aware(instant))
        assert following is not None  # The dialect refuses a date that never comes.
        return following


class Cron(Calendar):
    """Does the work of the public `CronTrigger`, and also counts instants for the scheduler."""

    def __init__(self, expression: str, time_zone: str | tzinfo) -> None:
        self._parsed = dialect.parse(expression)
        self.zone = zone(time_zone)
        self.expression = " ".join(expression.split())

    def _days(self, first: date) -> Iterator[tuple[date, Times]]:
        parsed, day = self._parsed, first - DAY
        times = walltimes.times_of(parsed.hours, parsed.minutes, parsed.seconds)
        while True:
            yield (day := _next_date(parsed.dates, day)), times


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
