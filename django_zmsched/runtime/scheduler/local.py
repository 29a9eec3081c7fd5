"""Fires the per-replica schedules, by the host's clock and with no database."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime, timedelta

from ...declare.schedulespec import ScheduleSpec
from ...execution.observers import Skipped
from ...triggers.timing import Busy
from .executions import ScheduleExecution
from .pool import RunPool

_SET_BACK = timedelta(minutes=1)


class LocalSchedules:
    def __init__(self, specs: Iterable[ScheduleSpec], now: datetime, pool: RunPool) -> None:
        self._next_at = {spec: spec.timing.first(now) for spec in specs}
        self._last: dict[ScheduleSpec, ScheduleExecution] = {}
        #: The instants fired most recently, so that setting the clock back does not repeat them.
        self._fired = {spec: deque[datetime](maxlen=1000) for spec in self._next_at}
        self._pool, self._last_look = pool, now

    def fire(self, now: datetime, due_by: datetime) -> None:
        """Queue a run for each schedule that is due, and report the instants that are skipped."""
        # If the clock was set far back, recompute the next instants. Otherwise no schedule would
        # fire until the clock had caught up again.
        if now < self._last_look - _SET_BACK:
            self._next_at = {spec: spec.timing.after(now) for spec in self._next_at}
        self._last_look = now
        for spec, next_at in self._next_at.items():
            if next_at + spec.timing.offset > due_by:
                continue
            last = self._last.get(spec)
            busy = Busy(last.started_at, last.standing().finished_at) if last else None
            plan = spec.timing.plan(next_at, now, busy)
            self._next_at[spec] = plan.next_at
            for skip in plan.skips:
                first = spec.timing.local(skip.first)
                self._pool.skip(Skipped(spec.name, first, skip.reason, skip.instants))
            if plan.fire and plan.fire not in self._fired[spec]:
                self._fired[spec].append(plan.fire)
                run = ScheduleExecution(spec, plan.fire, now, self._pool.report_interruption)
                self._last[spec] = run
                self._pool.add(run)

    def next_look(self, after: datetime) -> datetime | None:
        """Return the earliest time after `after` at which a schedule is due.

        Schedules that are already overdue are left out. They are waiting for their previous run,
        and the end of that run wakes the scheduler.
        """
        looks = (next_at + spec.timing.offset for spec, next_at in self._next_at.items())
        return min((look for look in looks if look > after), default=None)
