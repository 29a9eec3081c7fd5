"""Runs schedules' handlers in their own threads, so that jobs cannot delay them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator

from ... import conf
from ...clock import Clock
from ...common.health import Problem, Severity, hang_limit
from ...execution import observers
from ...execution.base import Runner
from ...execution.observers import Observers, Skipped
from ...execution.runners.inline import Inline
from ...execution.runners.slots import Slots
from ..meter import Meter
from .executions import ScheduleExecution

#: The most schedule runs that a pool runs at once, unless the CONCURRENCY setting is higher. It is
#: limited because each run may use a database connection.
AT_A_TIME = 16


class RunPool:
    """A thread pool for schedules. Its threads exit and disconnect when no run is waiting."""

    def __init__(
        self, clock: Clock, lease: float, observers: Observers, meter: Meter, named: Collection[str]
    ) -> None:
        """`named` lists the schedules in the code. Metrics label all others as "(stored)"."""
        self._observers, self._lease, self.meter, self._named = observers, lease, meter, named
        self._size = max(AT_A_TIME, conf.settings().concurrency)
        self._slots = Slots(self, self._work, clock, lease, "schedule")
        self._slots.add(self._size)
        self._slots.threads.keep_none()
        #: Set when a run is interrupted or ends, to wake the scheduler's thread.
        self.changed = threading.Event()
        #: How many runs have been added in total. `tick()` repeats until this stops growing.
        self.added = 0
        self._lock = threading.Lock()
        self._unfinished: set[ScheduleExecution] = set()
        self._waiting: deque[ScheduleExecution] = deque()

    def add(self, run: ScheduleExecution) -> None:
        """Queue a run until `start_waiting` or `run_waiting_inline` is called."""
        with self._lock:
            self._unfinished.add(run)
            run.queued_at, self.added = time.monotonic(), self.added + 1
            self._waiting.append(run)

    def start_waiting(self) -> None:
        self._slots.fill()

    def run_waiting_inline(self) -> None:
        while run := self.take():
            self._work(run, Inline())

    def skip(self, skipped: Skipped) -> None:
        """Count skipped instants in the metrics, and pass them to the `on_skipped` callback."""
        label = skipped.name if skipped.name in self._named else "(stored)"
        self.meter.count("skips", label, skipped.reason, by=skipped.count)
        self._observers.skipped(skipped)

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> ScheduleExecution | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def _work(self, run: ScheduleExecution, runner: Runner | None) -> None:
        if runner:
            if runner.start(run):
                runner.call(run)
            runner.clean_up(run)
        run.await_report()
        if run.began is None and not (run.signal.aborted or run.final):
            # The thread could not connect, so the run never began. Put it back in the queue, since
            # unlike a job, a schedule's run has no retries.
            with self._lock:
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

    def problems(self) -> Iterator[Problem]:
        yield from self._slots.problems()
        with self._lock:
            waited = time.monotonic() - self._waiting[0].queued_at if self._waiting else 0
        if waited > hang_limit(self._lease):
            text = f"schedules wait for a connection, or for one of their {self._size} threads"
            yield Problem(Severity.OUTSIDE, text)
