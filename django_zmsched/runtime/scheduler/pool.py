"""Gives runs threads of their own, so that no job can delay them, and reports how they end."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator

from ... import conf
from ...clock import Clock
from ...common.progress import hang_limit
from ...execution import observers
from ...execution.observers import Observers
from ...execution.runners.slots import Slots
from ..meter import Meter
from .executions import ScheduleExecution

#: Runs at a time, unless CONCURRENCY is higher. Each may hold a connection, so others wait.
AT_A_TIME = 16


class RunPool:
    """A `Source` for slots whose threads end, and close their connections, when no run waits."""

    def __init__(self, clock: Clock, lease: float, observers: Observers, meter: Meter) -> None:
        self._observers, self._lease, self.meter = observers, lease, meter
        self._size = max(AT_A_TIME, conf.settings().concurrency)
        self._slots = Slots(self, clock, lease, "schedule")
        self._slots.add(self._size)
        self._slots.threads.keep_none()
        #: Set when a run has been interrupted or has ended.
        self.changed = threading.Event()
        self._lock = threading.Lock()
        self._unfinished: set[ScheduleExecution] = set()
        self._waiting: deque[ScheduleExecution] = deque()

    def start(self, run: ScheduleExecution) -> None:
        with self._lock:
            self._unfinished.add(run)
            run.queued_at = time.monotonic()
            self._waiting.append(run)
        self._slots.fill()

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> ScheduleExecution | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def finish(self, run: ScheduleExecution) -> None:
        run.await_report()
        if run.began is None and not (run.signal.aborted or run.final):
            with self._lock:  # Its slot had no connection for it. A run has no second attempt.
                self._waiting.appendleft(run)
            return
        standing = run.final or run.last_standing()
        try:
            if standing.outcome == "failed" and run.error is not None:
                self._observers.failed(run.context(), run.error)
            elif standing.outcome == "done":
                observers.log(logging.DEBUG, run.context(), "is done")
            elif not (run.interruption or run.final):
                observers.log(logging.WARNING, run.context(), f"is lost: {standing.error}")
            self.meter.count("runs", run.name, standing.outcome)
        finally:
            run.final = standing
            self._unfinished.discard(run)
            self.changed.set()

    def report_interruption(self, run: ScheduleExecution) -> None:
        assert run.interruption is not None
        self._observers.failed(run.context(), run.interruption)
        self.changed.set()

    def unfinished(self) -> list[ScheduleExecution]:
        return list(self._unfinished)

    @property
    def full(self) -> bool:
        return len(self._unfinished) >= self._size

    def hangs(self) -> Iterator[str]:
        return self._slots.stalls(hang_limit(self._lease))

    def troubles(self) -> Iterator[str]:
        with self._lock:
            waited = time.monotonic() - self._waiting[0].queued_at if self._waiting else 0
        if waited > hang_limit(self._lease):
            yield f"schedules wait for a connection, or for one of their {self._size} threads"
