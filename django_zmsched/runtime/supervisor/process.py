"""The main thread of `runscheduler`: it starts a replica, watches it, and stops it."""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ... import compat
from ...common import threads
from ...common.health import Problem, Severity
from ...common.logs import logger
from ...execution.runners import inline
from ...store import db
from ..monitoring.status import FINISHING, Status
from ..scheduler.service import SchedulerService
from ..service import Service, share_heartbeat, stop
from ..worker.service import WorkerService
from .stop_requests import StopRequests


@dataclass
class Process:
    scheduler: SchedulerService | None
    worker: WorkerService | None
    requests: StopRequests
    #: This function is called regularly, and raises if the process must not go on.
    verify: Callable[[], object]
    burst: bool = False
    reload: bool = False
    max_memory: int | None = None
    #: The pipe on which a supervised process reports its status.
    report_to: int | None = None

    def __post_init__(self) -> None:
        self._services: list[Service] = [each for each in (self.scheduler, self.worker) if each]
        self._grace = self._services[0].grace
        if self.worker and self.scheduler:
            share_heartbeat(self.worker, self.scheduler)
        self._retiring = self._code_changed = self._burst_over = False
        self._burst_error: BaseException | None = None
        #: Whether the process ended in order to be replaced.
        self.recycled = False

    def run(self) -> None:
        if self.requests.stop:
            return
        if self.burst and inline.is_required():
            self._run_burst()
        else:
            self._run_until_stopped()
        if self._burst_error:
            raise self._burst_error

    def _run_until_stopped(self) -> None:
        if self.burst:
            threads.run_once("burst", self._run_burst)
        else:
            for service in reversed(self._services):
                service.start()
        if self.reload:
            threads.run_once("reloader", self._watch_code)
        grace = self._grace
        counts_jobs = self.worker and self.worker.max_jobs < math.inf
        try:
            while not (self.requests.stop or self._burst_over):
                self.verify()
                if (retirement := self._reason_to_retire()) is not None:
                    logger.info("Stopping, to be replaced: %s", retirement[0])
                    self._retiring, grace = True, retirement[1]
                    break
                self._report()
                self.requests.wait(0.25 if self.report_to or counts_jobs else 1)
        finally:
            self.recycled = self._retiring or bool(self.worker and self.worker.exhausted())
            self._stop(grace)

    def _stop(self, grace: float) -> None:
        def stop_and_wake(seconds: float) -> None:
            hurry = self.requests.hurry
            stop(self._services, seconds, patient=not hurry, hurry=hurry)
            self.requests.wake()

        if self.requests.stop:
            why = " after --max-seconds" * self.requests.is_out_of_time
            logger.info("Stopping%s; waiting up to %g s for what is running", why, grace)
        if self.requests.stop and self._finishing():
            logger.info("A job that must not be rerun may take longer; a second signal aborts it")
        thread, hurried = threads.run_once("stop", stop_and_wake, grace), False
        while thread.is_alive():
            self._report()
            self.requests.wait(0.25)
            thread.join(0.01)
            # A process that stops to be replaced may wait for its jobs without limit. Shorten the
            # wait if a stop signal arrives or a thread hangs.
            pressed = self.requests.stop or self._hang()
            shorter = 0 if self.requests.hurry else self._grace if pressed else grace
            if shorter < grace or self.requests.hurry > hurried:
                hurried = self.requests.hurry
                threads.run_once("stop", stop_and_wake, grace := shorter)
        self._report()

    def _finishing(self) -> bool:
        return any(each.has_unrepeatable_run() for each in self._services)

    def _run_burst(self) -> None:
        try:
            if self.scheduler:
                self.scheduler.tick()
            if self.worker and not self.requests.stop:
                self.worker.run_once(until=lambda: self.requests.stop)
            if inline.is_required():
                stop(self._services, self._grace)
        except BaseException as error:
            self._burst_error = error
        self._burst_over = True
        self.requests.wake()

    def _watch_code(self) -> None:
        compat.wait_for_code_change(threading.main_thread())
        self._code_changed = True

    def _hang(self) -> str | None:
        """Describe the problem if one of our threads seems to be stuck for good, or return None."""
        severity, text = max(self._problems(), default=(Severity.OUTSIDE, None))
        if severity == Severity.STUCK:
            return "a handler is stuck past its timeout"
        # On SQLite, our threads all block while an atomic handler runs, so that is not a hang.
        return text if severity == Severity.HUNG and not db.vendor().has_one_writer else None

    def _problems(self) -> list[Problem]:
        return list(dict.fromkeys(each for one in self._services for each in one.problems()))

    def _reason_to_retire(self) -> tuple[str, float] | None:
        """Return why the process should be replaced, and how long to wait for what is running."""
        if self._code_changed:
            return "the code has changed", self._grace
        if self.report_to and (hang := self._hang()):
            return hang, self._grace
        if self.worker and self.worker.exhausted():
            return f"it has started {self.worker.max_jobs:,} jobs", math.inf
        # Check the memory only once a job has started. Otherwise, with too low a limit, the process
        # would be replaced over and over without doing any work.
        worked = not self.worker or self.worker.started()
        if self.max_memory and worked and (used := peak_megabytes()) > self.max_memory:
            return f"it has used {used:,.0f} MB", math.inf
        return None

    def status(self) -> Status:
        unready = ["it is stopping"] if self.requests.stop or self._retiring else []
        if unready and self._finishing():
            unready.append(FINISHING)
        heartbeat = self._services[0].heartbeat
        loops = [loop for each in self._services for loop in each.all_loops()]
        failing = [duty for loop in loops for duty in loop.duties if duty.error is not None]
        in_outage = any(duty.in_outage for duty in failing)
        if in_outage or not all(map(heartbeat.vouches_for, self._services)):
            unready.append("it cannot reach the database")
        unready += [f"{duty.name} fails" for duty in failing if not duty.in_outage]
        stalls = [text for severity, text in self._problems() if severity >= Severity.STALLED]
        return Status(stalls, unready, self._retiring, heartbeat.meter.snapshot())

    def _report(self) -> None:
        if self.report_to:
            with suppress(OSError):  # The supervisor has died, so we are stopping already.
                self.status().send(self.report_to)

    def aborted_handlers(self) -> bool:
        return any(each.aborted_at_shutdown for each in self._services)

    def abandons_handlers(self) -> bool:
        return any(each.running() for each in self._services)


def peak_megabytes() -> float:
    import resource  # Windows has no such module.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10
