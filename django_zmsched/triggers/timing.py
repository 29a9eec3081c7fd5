"""Decides which instants of a due schedule are fired or skipped, for every kind of schedule."""

import hashlib
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from .bounds import END, TICK
from .walltimes import Calendar

MAX_CATCH_UP = 1000
_CLOCK_SLACK = timedelta(seconds=2)


class Busy(NamedTuple):
    """Says when the schedule's last run began and when it ended. `until` is None while it runs."""

    since: datetime
    until: datetime | None
    #: Whether the run was started by hand. Such a run does not delay an interval's next run.
    manual: bool = False


class Skip(NamedTuple):
    reason: str
    first: datetime
    last: datetime
    instants: int
    #: The remark says why the instants were missed. It is None if they were simply too late.
    remark: str | None = None


@dataclass(frozen=True)
class Plan:
    next_at: datetime
    fire: datetime | None = None
    skips: list[Skip] = field(default_factory=list)
    #: Times that came due and must still run, as after a pause. None means no change.
    owed: list[datetime] | None = None


@dataclass(frozen=True)
class Timing:
    trigger: Calendar | timedelta
    tolerance: timedelta = timedelta(seconds=60)
    catch_up: str = "none"
    #: The schedule's jitter: a fixed delay between each scheduled time and the start of its run.
    offset: timedelta = timedelta()
    #: The bounds of the instants, both inclusive.
    starts_at: datetime | None = None
    ends_at: datetime | None = None
    #: Whether an instant that comes during the last job waits for it, and is not skipped.
    waits: bool = False

    def __str__(self) -> str:
        if isinstance(self.trigger, Calendar):
            text = f"{self.trigger.expression} ({self.trigger.zone})"
        else:
            text = f"every {self.trigger.total_seconds():.10g} s"
        for word, bound in (("from", self.starts_at), ("until", self.ends_at)):
            text += f" {word} {self.local(bound):%Y-%m-%d %H:%M:%S}" if bound else ""
        return text

    def local(self, instant: datetime) -> datetime:
        zone = self.trigger.zone if isinstance(self.trigger, Calendar) else UTC
        return instant.astimezone(zone)

    def first(self, now: datetime) -> datetime:
        """Return the first instant of a schedule that is new. It may start at this very moment."""
        return self.after(now - TICK if now == self.starts_at else now)

    def after(self, instant: datetime) -> datetime:
        """Return the instant that follows, or `END` if there is none."""
        start = self.starts_at if self.starts_at and instant < self.starts_at else None
        if isinstance(self.trigger, timedelta):
            return self.bounded(start or instant + self.trigger)
        return self.bounded(self.trigger.next_after(start - TICK if start else instant) or END)

    def bounded(self, instant: datetime) -> datetime:
        return END if instant > (self.ends_at or END) else instant

    def _between(self, after: datetime, until: datetime, keep: int) -> tuple[int, list[datetime]]:
        assert isinstance(self.trigger, Calendar)
        return self.trigger.between(after, min(until, self.ends_at or END), keep)

    def plan(self, next_at: datetime, now: datetime, busy: Busy | None) -> Plan:
        """Decide what to fire and to skip, from `next_at`, the first instant not yet handled."""
        if isinstance(self.trigger, timedelta):
            return self._plan_interval(self.trigger, next_at, now, busy)
        if self.waits:
            return self._plan_waiting([], next_at, now, busy)
        if busy and next_at + self.offset > busy.since:
            # Skip the times that came due while the previous run was going, even if it has ended.
            overlap = self._skip_during(busy, next_at, now)
            if busy.until is None:
                return overlap
            rest = self._plan_due(overlap.next_at, now)
            return replace(rest, skips=overlap.skips + rest.skips)
        if busy and busy.until is None:
            # These times came due before the current run began. Only catch_up="all" keeps them.
            if self.catch_up == "all":
                return Plan(next_at)
            return self.skip("missed", next_at, now, "overtaken")
        return self._plan_due(next_at, now)

    def _skip_during(self, busy: Busy, next_at: datetime, now: datetime) -> Plan:
        return self.skip("still-running", next_at, _held_until(busy, now))

    def _plan_waiting(
        self, owed: list[datetime], next_at: datetime, now: datetime, busy: Busy | None
    ) -> Plan:
        """Put the due instants in line behind those that are `owed`, and fire the first if free."""
        due = self.settle(next_at, now, busy)
        line = sorted({*owed, *(due.owed or ())})
        missed = [Skip("missed", at, at, 1, "overtaken") for at in line[:-MAX_CATCH_UP]]
        line = line[-MAX_CATCH_UP:]
        # The first in line lies ahead if the clock has been set back.
        fires = line and line[0] <= now and not (busy and busy.until is None)
        return Plan(due.next_at, line.pop(0) if fires else None, missed + due.skips, line)

    def settle(self, next_at: datetime, now: datetime, busy: Busy | None) -> Plan:
        """Return a plan that moves `next_at` past all due times, but fires none of them now.

        The times that still have to run are listed in the plan's `owed`.
        """
        if self.waits:
            plain = replace(self, waits=False)
            # All instants that came during the last job are owed, and the rest as `catch_up` says.
            held = Plan(next_at)
            if busy:
                held = replace(plain, catch_up="all").settle(next_at, _held_until(busy, now), None)
            free = plain.settle(held.next_at, now, None)
            owed = [*(held.owed or ()), *(free.owed or ())]
            return Plan(free.next_at, skips=held.skips + free.skips, owed=owed)
        plan = self.plan(next_at, now, busy)
        # If due times remain, they are waiting for the current run to end. Plan again as if it had.
        if plan.fire is None and plan.next_at + self.offset <= now:
            plan = self.plan(plan.next_at, now, None)
        if plan.fire is None:
            return replace(plan, owed=[])
        rest: list[datetime] = []
        if isinstance(self.trigger, Calendar) and plan.next_at + self.offset <= now:
            _, rest = self._between(plan.fire, now - self.offset, MAX_CATCH_UP)
        next_at = self.after(rest[-1]) if rest else plan.next_at
        return Plan(next_at, skips=plan.skips, owed=[plan.fire, *rest])

    def plan_owed(
        self, owed: list[datetime], next_at: datetime, now: datetime, busy: Busy | None
    ) -> Plan:
        """Fire or skip the `owed` times, as the schedule's `catch_up` option says.

        These came due before a pause or a redefinition, or in an outage, and have not run yet.
        If the schedule waits, they are its line, and all of them run.
        """
        if self.waits:
            return self._plan_waiting(owed, next_at, now, busy)
        if busy and busy.since < owed[0] + self.offset and isinstance(self.trigger, Calendar):
            # This run is from before the outage, and no part of the catching up. So the times that
            # come while it goes on are skipped as usual.
            overlap = self._skip_during(busy, next_at, now)
            if overlap.skips:
                return overlap
        if busy and busy.until is None:
            return Plan(next_at)
        kept = owed[-(MAX_CATCH_UP if self.catch_up == "all" else 1) :]
        remark: str | None = "overtaken"
        if self.catch_up != "all" and next_at + self.offset <= now:
            kept = []
        elif isinstance(self.trigger, timedelta):
            next_at = self.after(now)
        elif self.catch_up == "none" and self.is_late(owed[-1], now):
            kept, remark = [], None
        missed = [Skip("missed", at, at, 1, remark) for at in owed[: len(owed) - len(kept)]]
        return Plan(next_at, kept[0] if kept else None, missed, kept[1:])

    def is_late(self, instant: datetime, now: datetime) -> bool:
        return now - self.offset - instant > self.tolerance

    def skip(
        self, reason: str, next_at: datetime, now: datetime, remark: str | None = None
    ) -> Plan:
        """Return a plan that skips every due instant, for `reason`."""
        if next_at + self.offset > now:
            return Plan(next_at)
        if isinstance(self.trigger, timedelta):
            return Plan(self.after(now), skips=[Skip(reason, next_at, next_at, 1, remark)])
        count, newest = self._between(next_at, now - self.offset, keep=1)
        last = newest[0] if newest else next_at
        return Plan(self.after(last), skips=[Skip(reason, next_at, last, count + 1, remark)])

    def _plan_due(self, next_at: datetime, now: datetime) -> Plan:
        horizon = now - self.offset
        if next_at > horizon:
            return Plan(next_at)
        keep = MAX_CATCH_UP if self.catch_up == "all" else 1
        _, newest = self._between(next_at, horizon, keep)
        fire = [next_at, *newest][-keep:][0]
        if self.catch_up == "none" and self.is_late(fire, now):
            return self.skip("missed", next_at, now)
        missed = self.skip("missed", next_at, fire + self.offset - TICK, "overtaken")
        return Plan(self.after(fire), fire, missed.skips)

    def _plan_interval(
        self, every: timedelta, next_at: datetime, now: datetime, busy: Busy | None
    ) -> Plan:
        if busy and busy.manual:
            if busy.until is None:
                return Plan(next_at)
            busy = None
        if busy and busy.until and next_at == self.starts_at:
            busy = None  # It begins anew at its start, whenever it last ran.
        # An interval counts from the end of the last run, or from now if that run is still going.
        # An end that lies well in the future is ignored: the clock has since been set back.
        if busy and (busy.until or now) <= now + _CLOCK_SLACK:
            next_at = self.bounded(max(next_at, (busy.until or now) + every))
        return Plan(self.after(now), next_at) if next_at + self.offset <= now else Plan(next_at)


def _held_until(busy: Busy, now: datetime) -> datetime:
    return now if busy.until is None else min(now, busy.until - TICK)


def offset(name: str, jitter: timedelta) -> timedelta:
    """Return a delay below `jitter`, from a hash of the name that is the same on every replica."""
    fraction = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) / 2**32
    return timedelta(milliseconds=int(jitter.total_seconds() * 1000 * fraction))
