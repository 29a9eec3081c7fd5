"""The base of the scheduler, worker and relay receiver: starting, stopping and health."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .. import clock as clocks
from .. import compat, conf
from ..clock import Clock
from ..common import threads, values
from ..common.health import Problem, Severity
from ..common.logs import logger
from ..common.values import Duration
from ..execution.base import Execution
from ..execution.context import abort
from ..execution.runners import inline
from ..store import connections
from .heartbeat import Heartbeat
from .loop import Loop

#: At shutdown, the seconds allowed for aborted handlers to exit, and then for the final writes.
LINGER, LAST_WRITES = 0.5, 5.0


class Grace:
    """The deadline of a shutdown. It can be moved earlier, but never later.

    It passes as soon as either the given clock, which a test may control, or real time reaches it.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clocks.current() if clock is clocks.SYSTEM else clock
        self._by_clock = self._by_host = math.inf

    def at_most(self, seconds: float) -> None:
        self._by_clock = min(self._by_clock, clocks.elapsed(self._clock) + seconds)
        self._by_host = min(self._by_host, time.monotonic() + seconds)

    def wait_while(self, busy: Callable[[], bool]) -> None:
        while busy() and clocks.elapsed(self._clock) < self._by_clock:
            if time.monotonic() >= self._by_host:
                return
            time.sleep(0.005)


class Service(ABC):
    def __init__(self, clock: Clock | None, lease: Duration | None, grace: Duration | None) -> None:
        settings = conf.settings()
        self.clock = clock or clocks.SYSTEM
        self.lease = settings.lease if lease is None else values.seconds(lease, "lease")
        self.grace = shortened(math.inf, settings.grace if grace is None else grace)
        self.heartbeat = Heartbeat(self.clock, self.lease)
        self.loops: list[Loop] = []
        #: Whether the service has been started or used, and so needs a shutdown.
        self.is_open = False
        self.stopping: Grace | None = None
        self.aborted_at_shutdown = False
        self._opening_or_closing = threading.RLock()

    def start(self) -> None:
        with self._opening_or_closing:
            if not self.loops:
                self.is_open = True
                self._start()

    def shutdown(self, grace: Duration | None = None) -> None:
        stop([self], shortened(self.grace, grace), patient=grace is None)

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def running(self) -> Sequence[Execution]:
        """Return the jobs or schedule runs that the service has taken on and not yet finished."""

    @abstractmethod
    def busy(self) -> bool:
        """Whether a handler is running, or may be about to start."""

    @abstractmethod
    def _release(self) -> None:
        """Make the last writes of a shutdown. It is called again if it raises."""

    def use_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat

    def stop_taking_work(self, grace: Grace) -> None:
        self.stopping = grace
        self.wake()

    def wake(self) -> None:
        for loop in self.loops:
            loop.wake.set()

    def has_unrepeatable_run(self) -> bool:
        """Whether a job with `rerun=False` is running, which an abort would leave half done."""
        return any(not (each.rerun or each.signal.aborted) for each in self.running())

    def problems(self) -> Iterator[Problem]:
        """Yield what is wrong with the service, without asking the database."""
        since = time.monotonic() - self.grace
        for each in self.running():
            if each.timed_out_at and each.timed_out_at + each.kill_after <= since:
                yield Problem(Severity.STUCK, f"{each.name} is stuck past its timeout")
        for loop in self.all_loops():
            yield from loop.problems()

    def all_loops(self) -> list[Loop]:
        return [*self.loops, *filter(None, [self.heartbeat.loop])]

    @contextmanager
    def in_callers_thread(self) -> Iterator[None]:
        self.is_open = True
        previous = clocks.given.set(self.clock)
        try:
            yield
        finally:
            clocks.given.reset(previous)

    def close(self, deadline: float) -> None:
        with self._opening_or_closing:
            if self.is_open:
                self._stop_threads(deadline)
                self._release_by(deadline)
                self.loops, self.is_open = [], False
            self.stopping = None

    def _stop_threads(self, deadline: float) -> None:
        for loop in self.loops:
            loop.stop()
        for loop in self.loops:
            loop.join(max(0, min(1, deadline - time.monotonic())))

    def _release_by(self, deadline: float) -> None:
        if inline.is_required():
            with self.in_callers_thread():
                self._release()
        else:
            # Write from another thread, so that a hung database cannot keep the process alive.
            last_writes = threads.run_once("release", self._keep_releasing, deadline)
            last_writes.join(max(0.1, deadline - time.monotonic()))

    def _keep_releasing(self, deadline: float) -> None:
        clocks.given.set(self.clock)
        connection = connections.install("loop", self.lease)
        while True:
            try:
                return self._release()
            except Exception as error:
                if time.monotonic() + 0.2 > deadline:
                    return logger.warning(
                        "What this replica holds could not be released, and will lapse within a "
                        "lease: %s",
                        type(error).__name__,
                    )
                time.sleep(0.1)
            finally:
                compat.discard(connection)


def shortened(seconds: float, grace: Duration | None) -> float:
    return seconds if grace is None else min(seconds, values.span(grace, "grace").total_seconds())


def share_heartbeat(worker: Service, scheduler: Service) -> None:
    """Make a worker and a scheduler one replica, if they have the same clock and lease."""
    keep_same_time = worker.clock is scheduler.clock and worker.lease == scheduler.lease
    if keep_same_time and not scheduler.is_open:
        scheduler.use_heartbeat(worker.heartbeat)


def stop(
    services: Sequence[Service], seconds: float, *, patient: bool = False, hurry: bool = False
) -> None:
    """Stop taking work, wait `seconds` for handlers, abort the rest, and free jobs and leases.

    If `patient`, the wait for jobs that must not be rerun has no limit; another call can end it.
    An aborted isolated job gets its `kill_after` seconds to clean up, unless `hurry` is set.
    """
    services = [each for each in services if each.is_open]
    if not services:
        return
    grace = next((each.stopping for each in services if each.stopping), Grace(services[0].clock))
    grace.at_most(seconds)
    for service in services:
        service.stop_taking_work(grace)
    # The heartbeat continues during this wait, so other replicas do not take over our work.
    grace.wait_while(lambda: any(each.busy() for each in services))
    if patient:
        _abort(services, lambda execution: execution.rerun)
        Grace(clocks.SYSTEM).wait_while(
            lambda: any(each.has_unrepeatable_run() for each in services)
        )
    _abort(services, lambda execution: True)
    aborted_at = time.monotonic()

    def unwinding() -> bool:
        running = [each for service in services for each in service.running()]
        longest = 0 if hurry else max((each.kill_after for each in running), default=0)
        return time.monotonic() < aborted_at + longest + LINGER

    Grace(clocks.SYSTEM).wait_while(lambda: any(each.busy() for each in services) and unwinding())
    deadline = time.monotonic() + LAST_WRITES
    for service in services:
        service.close(deadline)


def _abort(services: Sequence[Service], which: Callable[[Execution], bool]) -> None:
    for service in services:
        for execution in filter(which, service.running()):
            service.aborted_at_shutdown = True
            abort(execution.signal, "shutdown")
