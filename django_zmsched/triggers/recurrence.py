"""Turns a recurrence rule into instants, from its DTSTART to its COUNT or UNTIL."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, tzinfo
from itertools import takewhile

from . import bounds, cron, rules, walltimes
from .bounds import END, TICK
from .ruledays import HORIZON, RuleDays
from .walltimes import DAY, Calendar, Times, unix

#: Counting to COUNT may take this much work, in days with instants, and reach this far.
_MOST_WORK, _MOST_YEARS = 37_000, 1000
#: Listing this many wall times anew takes about as long as counting one day.
_TIMES_PER_DAY = 40


class RRuleTrigger:
    """Finds the instants of a recurrence rule of RFC 5545 in a time zone."""

    def __init__(self, rule: str, starts_at: date, time_zone: str | tzinfo = "UTC") -> None:
        start = bounds.start(bounds.read(starts_at, "starts_at"), zone := cron.zone(time_zone))
        self._recurrence = Recurrence(rule, start, zone)
        self.rule, self.starts_at, self.time_zone = self._recurrence.expression, start, str(zone)

    def __repr__(self) -> str:
        return f"RRuleTrigger({self.rule!r}, {self.starts_at!r}, time_zone={self.time_zone!r})"

    def next_after(self, instant: datetime) -> datetime | None:
        """Return the first instant strictly after `instant`, in UTC, or None after the last."""
        return self._recurrence.next_after(walltimes.aware(instant))


class Recurrence(Calendar):
    """Does the work of the public `RRuleTrigger`, and also counts instants for the scheduler."""

    #: Whether the start itself fires, in place of its wall time's first pass.
    _adds_start = False

    def __init__(
        self, text: str, start: datetime, zone: tzinfo, count_ends_at: datetime | None = None
    ) -> None:
        """`start` is DTSTART in the zone. Give `count_ends_at` if it is known, to save counting."""
        self.rule = rule = rules.parse(text)
        self.expression, self.zone, self.start = rule.text, zone, start.replace(microsecond=0)
        self._wall_times = RuleDays(rule, self.start)
        self._before_start, self._end = self.start.astimezone(UTC) - TICK, END
        self._adds_start = self._is_second_pass()
        if self.next_after(self._before_start) is None:
            raise rules.refuse(text, f"it never fires in the {HORIZON} years from starts_at")
        #: For a rule with COUNT, a time between its last instant and the one that would follow.
        self.count_ends_at = (count_ends_at or self._count(rule.count)) if rule.count else None
        self._end = self.count_ends_at or END
        if rule.until and rule.until.year < END.year:
            self._end = bounds.end(rule.until, zone)
            if self.next_after(self._before_start) is None:
                raise rules.refuse(text, "it never fires, as UNTIL comes before its first instant")

    def _is_second_pass(self) -> bool:
        """Whether the rule has the start's wall time, but an hour before, as the clocks go back."""
        start, first_pass = self.start.astimezone(UTC), self.start.replace(fold=0).astimezone(UTC)
        if first_pass >= start or self.next_after(self._before_start) == start:
            return False
        base, offsets, first = next(super()._after(first_pass - TICK), (0, (0,), 0))
        return base + offsets[first] == unix(first_pass)

    def _days(self, first: date) -> Iterator[tuple[date, Times]]:
        last = self._end.date() + DAY
        return takewhile(lambda each: each[0] <= last, self._wall_times.since(first))

    def _after(self, instant: datetime) -> Iterator[tuple[int, Sequence[int], int]]:
        if instant >= self._end:
            return
        last = unix(self._end)
        if self._adds_start and instant <= self._before_start < self._end:
            yield unix(self.start), (0,), 0
        for base, offsets, first in super()._after(max(instant, self._before_start)):
            if base + offsets[-1] > last:
                if (end := bisect_right(offsets, last - base)) > first:
                    yield base, offsets[:end], first
                return
            yield base, offsets, first

    def _count(self, left: int) -> datetime:
        """Count instants from the start, and return a time at which `left` of them have passed."""
        work, seen = 0, dict[int, Sequence[int]]()
        for base, offsets, first in self._after(self._before_start):
            if first + left <= len(offsets):
                last = datetime.fromtimestamp(base + offsets[first + left - 1], UTC)
                # Halfway to the next, so that a later change to the zone's rules moves no instant
                # across the end.
                return last + ((self.next_after(last) or last) - last) / 2
            left -= len(offsets) - first
            # Days share their lists of times, so a list costs work only when it is first seen.
            if id(offsets) not in seen and not isinstance(offsets, range):
                seen[id(offsets)], work = offsets, work + len(offsets) // _TIMES_PER_DAY
            years = (base - unix(self.start)) / (365.25 * walltimes.DAY_SECONDS)
            if (work := work + 1) > _MOST_WORK or years > _MOST_YEARS:
                why = "its COUNT is too costly to reach; leave it out, or end it with UNTIL"
                raise rules.refuse(self.expression, why)
        return END
