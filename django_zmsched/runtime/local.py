"""Fires the per-replica schedules, by the host's clock and with no database."""

from collections.abc import Callable, Iterable
from datetime import datetime

from ..schedulespec import ScheduleSpec
from ..triggers.timing import Busy, Skip
from .schedule_run import ScheduleRun


class LocalFiring:
    def __init__(
        self,
        specs: Iterable[ScheduleSpec],
        now: datetime,
        start: Callable[[ScheduleSpec, datetime, datetime], ScheduleRun],
        skip: Callable[[ScheduleSpec, Skip], None],
    ) -> None:
        self._next_at = {spec: spec.timing.after(now) for spec in specs}
        self._last: dict[ScheduleSpec, ScheduleRun] = {}
        self._start, self._skip = start, skip

    def __bool__(self) -> bool:
        return bool(self._next_at)

    def fire(self, now: datetime, due_by: datetime) -> None:
        for spec, next_at in self._next_at.items():
            if next_at + spec.timing.offset > due_by:
                continue
            last = self._last.get(spec)
            busy = Busy(last.started_at, last.finished_at) if last else None
            plan = spec.timing.plan(next_at, now, busy)
            self._next_at[spec] = plan.next_at
            for skip in plan.skips:
                self._skip(spec, skip)
            if plan.fire:
                self._last[spec] = self._start(spec, plan.fire, now)

    def next_look(self, after: datetime) -> datetime | None:
        """What is due already waits for its run to end, which wakes the loop."""
        looks = (next_at + spec.timing.offset for spec, next_at in self._next_at.items())
        return min((look for look in looks if look > after), default=None)
