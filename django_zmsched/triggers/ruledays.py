"""Finds the days and wall times of a recurrence rule, at a cost that no rule can make large.

dateutil says which days of a year match. It is never asked for more than one year, since it walks
from DTSTART, and can search for hours inside one call. INTERVAL and BYSETPOS are arithmetic here,
so a search can begin at any day.
"""

from bisect import bisect_left
from calendar import isleap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import MAXYEAR, date, datetime, time
from functools import cache, lru_cache
from itertools import groupby
from math import gcd
from typing import NamedTuple

from dateutil import rrule

from . import rules
from .rules import Rule
from .walltimes import DAY_SECONDS, Times, times_of

#: A search gives up after this many years without a day, and in any case at `LAST_YEAR`.
HORIZON, LAST_YEAR = 100, 9799
#: The most days after which a rule that steps through the day may meet the same times again.
_LONGEST_CYCLE = 1440
_HOURS, _SIXTY = tuple(range(24)), tuple(range(60))


class DayFilter(NamedTuple):
    """The parts of a rule that choose days, with those that default from DTSTART filled in."""

    months: tuple[int, ...]
    weeks: tuple[int, ...]
    yeardays: tuple[int, ...]
    monthdays: tuple[int, ...]
    weekdays: tuple[tuple[int, int], ...]
    wkst: int


class RuleDays:
    """The wall times of a rule from a DTSTART, without its COUNT, its UNTIL or a zone."""

    def __init__(self, rule: Rule, start: datetime) -> None:
        self._rule, self._filter = rule, day_filter(rule, start)
        #: The seconds in a period, or in a day if the period is longer.
        self._unit = unit = min(rules.PERIODS[rule.freq], DAY_SECONDS)
        # A part that is finer than the frequency adds times to each period. Any other limits them.
        parts = [
            (3600, rule.byhour, start.hour, _HOURS),
            (60, rule.byminute, start.minute, _SIXTY),
            (1, rule.bysecond, start.second, _SIXTY),
        ]
        added = [given or (own,) if size < unit else (0,) for size, given, own, _ in parts]
        limits = [given or every if size >= unit else (0,) for size, given, _, every in parts]
        self._times = times_of(*added)
        is_limited = any(given and size >= unit for size, given, *_ in parts)
        self._limits = tuple(limits) if is_limited else None
        self._has_long_periods = rules.PERIODS[rule.freq] > DAY_SECONDS
        if self._has_long_periods:
            self._first_period = self._period(start.toordinal())
        else:
            second = start.hour * 3600 + start.minute * 60 + start.second
            self._first_period = (start.toordinal() * DAY_SECONDS + second) // unit
            if rule.bysetpos:
                self._times = dict(_positions(rule.bysetpos, 1, self._times)).get(0, ())
        if is_limited and rule.interval // gcd(rule.interval, DAY_SECONDS // unit) > _LONGEST_CYCLE:
            why = "it is too costly, as its INTERVAL seldom meets its BYHOUR, BYMINUTE or BYSECOND"
            raise rules.refuse(rule.text, why)

    def since(self, first: date) -> Iterator[tuple[date, Times]]:
        """Yield each day from `first` on that has wall times, until there is none for a century."""
        search = _Search(self._filter, first.toordinal(), first.year + HORIZON)
        walk = self._in_long_periods if self._has_long_periods else self._in_short_periods
        for ordinal, times in walk(search) if self._times else ():
            if (day := date.fromordinal(ordinal)) >= first:
                search.last_year = day.year + HORIZON
                yield day, times

    def _in_short_periods(self, search: "_Search") -> Iterator[tuple[int, Times]]:
        interval, per_day = self._rule.interval, DAY_SECONDS // self._unit
        by_phase: dict[int, Times] = {}
        for day in search:
            # The phase is the number of the day's first period that INTERVAL does not pass over.
            if (phase := (self._first_period - day * per_day) % interval) >= per_day:
                search.next_day = day + phase // per_day
                continue
            if (times := by_phase.get(phase)) is None:
                starts = range(phase * self._unit, DAY_SECONDS, interval * self._unit)
                times = by_phase[phase] = _times_from(starts, self._limits, self._times)
            if times:
                yield day, times

    def _in_long_periods(self, search: "_Search") -> Iterator[tuple[int, Times]]:
        rule = self._rule
        # BYSETPOS counts from the start of a period, so the search has to begin there.
        if rule.bysetpos:
            search.next_day = self._first_day(self._period(search.next_day))
        by_size: dict[int, Sequence[tuple[int, Times]]] = {}
        for period, group in groupby(search, self._period):
            if ahead := (self._first_period - period) % rule.interval:
                search.next_day = self._first_day(period + ahead)
                continue
            if not rule.bysetpos:
                yield from ((day, self._times) for day in group)
                continue
            if (size := len(own := list(group))) not in by_size:
                by_size[size] = _positions(rule.bysetpos, size, self._times)
            yield from ((own[index], times) for index, times in by_size[size])

    def _period(self, ordinal: int) -> int:
        """Return the number of the week, month or year that has this day."""
        if self._rule.freq == "WEEKLY":
            return (ordinal - 1 - self._rule.wkst) // 7  # Day 1 is a Monday.
        day = date.fromordinal(ordinal)
        return day.year * 12 + day.month - 1 if self._rule.freq == "MONTHLY" else day.year

    def _first_day(self, period: int) -> int:
        if self._rule.freq == "WEEKLY":
            return period * 7 + 1 + self._rule.wkst
        year, month = divmod(period, 12) if self._rule.freq == "MONTHLY" else (period, 0)
        return date(year, month + 1, 1).toordinal()


@dataclass
class _Search:
    """Yields the ordinals of the days that match a filter, from `next_day` to `last_year`.

    Its caller moves those two on: to pass over what INTERVAL leaves out, and as it finds times.
    """

    chosen: DayFilter
    next_day: int
    last_year: int

    def __iter__(self) -> Iterator[int]:
        while (year := date.fromordinal(self.next_day).year) <= min(self.last_year, LAST_YEAR):
            new_year, days = date(year, 1, 1).toordinal(), _days_of(self.chosen, _twin(year))
            while (index := bisect_left(days, self.next_day - new_year)) < len(days):
                self.next_day = new_year + days[index] + 1
                yield new_year + days[index]
            self.next_day = max(self.next_day, new_year + 365 + isleap(year))


def day_filter(rule: Rule, start: datetime) -> DayFilter:
    months, monthdays, weekdays = rule.bymonth, rule.bymonthday, rule.byday
    if not (rule.byweekno or rule.byyearday or monthdays or weekdays):
        if rule.freq == "WEEKLY":
            weekdays = ((start.weekday(), 0),)
        elif rule.freq in ("MONTHLY", "YEARLY"):
            monthdays = (start.day,)
        if rule.freq == "YEARLY":
            months = months or (start.month,)
    if rule.freq == "MONTHLY":
        # With months named, dateutil counts a weekday such as 2FR within each, and not in the year.
        months = months or tuple(range(1, 13))
    return DayFilter(months, rule.byweekno, rule.byyearday, monthdays, weekdays, rule.wkst)


@cache
def _twin(year: int) -> int:
    """Return a year from 2001 to 2028 with the same calendar, so that few years are worked out."""

    def kind(year: int) -> tuple[int, bool, bool]:
        # The length of the year before decides the week number of the first days of January.
        return date(year, 1, 1).weekday(), isleap(year), isleap(year - 1)

    return next(each for each in range(2001, 2029) if kind(each) == kind(year))


@lru_cache(maxsize=4096)
def _days_of(chosen: DayFilter, year: int) -> tuple[int, ...]:
    """Return the days of a year that match, counted from 0."""
    weekdays = chosen.weekdays or tuple((day, 0) for day in range(7))
    plain = [rrule.weekday(day) for day, nth in weekdays if not nth]
    numbered = [rrule.weekday(day, nth) for day, nth in weekdays if nth]
    new_year, found = datetime.combine(date(year, 1, 1), time()), set[int]()
    # The two kinds are asked for apart, as dateutil would want a day to match both MO and 2FR.
    for some in filter(None, (plain, numbered)):
        days = rrule.rrule(
            rrule.YEARLY,
            new_year,
            interval=MAXYEAR,  # There is no second period, so dateutil stops after this year.
            wkst=chosen.wkst,
            bymonth=chosen.months or None,
            byweekno=chosen.weeks or None,
            byyearday=chosen.yeardays or None,
            bymonthday=chosen.monthdays or None,
            byweekday=some,
        )
        found.update((each - new_year).days for each in days)
    return tuple(sorted(found))


def _positions(positions: Sequence[int], days: int, times: Times) -> list[tuple[int, Times]]:
    """Apply BYSETPOS to a period of so many days. Returns each chosen day's index and times."""
    size = days * len(times)
    chosen = sorted({at - 1 if at > 0 else size + at for at in positions if abs(at) <= size})
    by_day = groupby(chosen, lambda index: index // len(times))
    return [(day, tuple(times[each % len(times)] for each in own)) for day, own in by_day]


@lru_cache(maxsize=1024)
def _times_from(starts: range, limits: tuple[tuple[int, ...], ...] | None, added: Times) -> Times:
    """Return a day's times, given when its periods start and the times within each period."""
    kept: Times = starts
    if limits:
        hours, minutes, seconds = map(frozenset, limits)
        if len(hours) * len(minutes) * len(seconds) < len(starts):
            kept = tuple(at for at in times_of(*limits) if at in starts)
        else:
            within = (at for at in starts if at // 3600 in hours and at // 60 % 60 in minutes)
            kept = tuple(at for at in within if at % 60 in seconds)
    return kept if added == (0,) else tuple(at + more for at in kept for more in added)
