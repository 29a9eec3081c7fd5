"""The main thread of `runscheduler`: it starts a replica, watches it, and stops it."""

import logging
import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from django.utils.autoreload import StatReloader

from . import executor
from .orders import Orders
from .scheduler import Scheduler
from .service import Runtime, Service, stop
from .vitals import Vitals
from .worker import Worker

logger = logging.getLogger("django_zmsched")


@dataclass
class Process:
    scheduler: Scheduler | None
    worker: Worker | None
    orders: Orders
    #: Raises if the process must not go on.
    verify: Callable[[], object]
    burst: bool = False
    reload: bool = False
    max_jobs: int | None = None
    max_memory: int | None = None
    #: Where a supervised process reports.
    report_to: Path | None = None

    def __post_init__(self) -> None:
        schedulers = [self.scheduler] if self.scheduler else []
        workers = [self.worker] if self.worker else []
        self._runtime = Runtime(schedulers=schedulers, workers=workers)
        self._services: list[Service] = [*schedulers, *workers]
        self._retiring = self._code_changed = self._burst_over = False
        self._burst_error: BaseException | None = None
        #: Whether it ended in order to be replaced.
        self.recycled = False
        if self.worker and self.max_jobs:
            self.worker._max_jobs = self.max_jobs

    def run(self) -> None:
        if self.burst and executor.must_run_here():
            self._run_burst()
        else:
            self._run_until_stopped()
        if self._burst_error:
            raise self._burst_error

    def _run_until_stopped(self) -> None:
        if self.burst:
            executor.aside(self._run_burst)
        else:
            self._runtime.start()
        if self.reload:
            _spawn(self._watch_code)
        grace = self._runtime._grace
        try:
            while not (self.orders.stop or self._burst_over):
                self.verify()
                if (retirement := self._reason_to_retire()) is not None:
                    logger.info("Stopping, to be replaced: %s", retirement[0])
                    self._retiring, grace = True, retirement[1]
                    break
                self._report()
                self.orders.wait(0.25 if self.report_to or self.max_jobs else 1)
        finally:
            self.recycled = self._retiring or bool(self.worker and self.worker._exhausted())
            self._stop(grace)

    def _stop(self, grace: float) -> None:
        def stopping(seconds: float) -> threading.Thread:
            def call() -> None:
                stop(self._services, seconds)
                self.orders.wake()

            return _spawn(call)

        if self.orders.stop:
            logger.info("Stopping; waiting up to %g s for what is running", grace)
        thread = stopping(grace)
        while thread.is_alive():
            self._report()
            self.orders.wait(0.25)
            thread.join(0.01)
            # A retirement waits for its jobs without limit, until there is a reason not to.
            pressed = self.orders.stop or self._stuck()
            shorter = 0 if self.orders.hurry else self._runtime._grace if pressed else grace
            if shorter < grace:
                stopping(grace := shorter)
        self._report()

    def _run_burst(self) -> None:
        try:
            if self.scheduler:
                self.scheduler.tick()
            if self.worker and not self.orders.stop:
                self.worker.run_once()
            if executor.must_run_here():
                self._runtime.shutdown()
        except BaseException as error:
            self._burst_error = error
        self._burst_over = True
        self.orders.wake()

    def _watch_code(self) -> None:
        with suppress(SystemExit):  # That is how Django's reloader says that a file changed.
            StatReloader().run(threading.main_thread())
        self._code_changed = True

    def _stuck(self) -> bool:
        return any(each._stuck(each._grace) for each in self._services)

    def _reason_to_retire(self) -> tuple[str, float] | None:
        """And how long to wait for what is running."""
        if self._code_changed:
            return "the code has changed", self._runtime._grace
        if self.report_to and self._stuck():
            return "a handler is stuck past its timeout", self._runtime._grace
        if self.worker and self.worker._exhausted():
            return f"it has started {self.max_jobs:,} jobs", math.inf
        # Not before it has done something, or too low a bound would restart it for ever.
        worked = not self.worker or self.worker._dispatcher.started
        if self.max_memory and worked and (used := peak_megabytes()) > self.max_memory:
            return f"it has used {used:,.0f} MB", math.inf
        return None

    def vitals(self) -> Vitals:
        unready = ["it is stopping"] if self.orders.stop or self._retiring else []
        heartbeat = self._services[0]._heartbeat
        loops = [*heartbeat.loops[:1], *(loop for each in self._services for loop in each._loops)]
        if any(loop.error for loop in loops) or not all(map(heartbeat.vouches_for, self._services)):
            unready.append("it cannot reach the database")
        ailments = dict.fromkeys(one for each in self._services for one in each._ailments())
        return Vitals([*ailments], unready, self._retiring, heartbeat.meter.snapshot())

    def _report(self) -> None:
        if self.report_to:
            with suppress(OSError):  # The supervisor says why, unless it has gone.
                self.vitals().write(self.report_to)

    def abandons_handlers(self) -> bool:
        return any(each._running() for each in self._services)


def _spawn(function: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=function, name="runscheduler", daemon=True)
    thread.start()
    return thread


def peak_megabytes() -> float:
    import resource  # Not on Windows.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10
