"""Starting and stopping, which a Scheduler and a Worker do alike."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from .. import clock as clocks
from .. import conf, values
from ..clock import Clock
from ..values import Duration
from . import executor, links
from .executor import Execution
from .heartbeat import Heartbeat
from .loop import Loop

logger = logging.getLogger("django_zmsched")

#: Seconds for aborted handlers to unwind, and then for the last writes.
LINGER, LAST_WRITES = 0.5, 5.0


class Grace:
    """A wait that a later call can only shorten. It ends by the clock or by real time."""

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
        self._clock = clock or clocks.SYSTEM
        self._lease = settings.lease if lease is None else values.seconds(lease, "lease")
        self._grace = read_grace(settings.grace if grace is None else grace)
        self._heartbeat = Heartbeat(self._clock, self._lease)
        self._loops: list[Loop] = []
        #: Held to start and to close.
        self._lock = threading.RLock()
        #: Whether there is anything to shut down.
        self._open = False
        self._stopping: Grace | None = None

    def start(self) -> None:
        """Start the threads, and return."""
        with self._lock:
            if not self._loops:
                self._open = True
                self._start()

    def shutdown(self, grace: Duration | None = None) -> None:
        """Take no more work, wait for what runs, abort the rest and release what is held."""
        stop([self], min(self._grace, read_grace(self._grace if grace is None else grace)))

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _running(self) -> list[Execution]: ...

    @abstractmethod
    def _busy(self) -> bool:
        """Whether a handler runs, or may be about to."""

    @abstractmethod
    def _release(self) -> None:
        """The last writes. It is called again if it raises."""

    def _quiesce(self) -> None:
        """Called once `_stopping` is set, for what cannot wait until a loop sees that."""
        self._wake()

    def _wake(self) -> None:
        for loop in self._loops:
            loop.wake.set()

    def _stuck(self, seconds: float = 0) -> list[Execution]:
        """The handlers that still run, this long after their timeout."""
        since = time.monotonic() - seconds
        return [e for e in self._running() if e.timed_out_at and e.timed_out_at <= since]

    def _ailments(self) -> list[str]:
        """What a restart would cure."""
        loops = [*self._loops, *self._heartbeat.loops[:1]]
        return [f"the {loop.name} loop hangs" for loop in loops if loop.hangs()] + [
            f"{each.name} is stuck past its timeout" for each in self._stuck(self._grace)
        ]

    def _troubles(self) -> list[str]:
        failing = [loop.name for loop in self._loops if loop.keeps_failing()]
        return self._ailments() + [f"the {name} loop keeps failing" for name in failing]

    @contextmanager
    def _by_hand(self) -> Iterator[None]:
        """For work in the caller's thread."""
        self._open = True
        previous = clocks.given.set(self._clock)
        try:
            yield
        finally:
            clocks.given.reset(previous)

    def _close(self, deadline: float) -> None:
        for loop in self._loops:
            loop.stop()
        for loop in self._loops:
            loop.join(max(0, min(1, deadline - time.monotonic())))
        if executor.must_run_here():
            with self._by_hand():
                self._release()
        else:
            # In a thread, so that a database that does not answer cannot keep the process alive.
            last = threading.Thread(target=self._release_until, args=[deadline], daemon=True)
            last.start()
            last.join(max(0.1, deadline - time.monotonic()))
        self._loops, self._open, self._stopping = [], False, None

    def _release_until(self, deadline: float) -> None:
        clocks.given.set(self._clock)
        link = links.install("loop", self._lease)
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
                links.drop(link)


def read_grace(grace: Duration) -> float:
    return values.span(grace, "grace").total_seconds()


def stop(services: Sequence[Service], seconds: float) -> None:
    services = [each for each in services if each._open]
    if not services:
        return
    grace = next((s._stopping for s in services if s._stopping), Grace(services[0]._clock))
    grace.at_most(seconds)
    for service in services:
        service._stopping = grace
        service._quiesce()
    # The heartbeat goes on meanwhile, so nothing is taken for lost during the wait.
    grace.wait_while(lambda: any(each._busy() for each in services))
    for service in services:
        for execution in service._running():
            execution.signal._abort("shutdown")
    linger = Grace(clocks.SYSTEM)
    linger.at_most(LINGER)
    linger.wait_while(lambda: any(each._busy() for each in services))
    deadline = time.monotonic() + LAST_WRITES
    for service in services:
        with service._lock:
            if service._open:
                service._close(deadline)
            service._stopping = None


class Runtime:
    """Workers and schedulers as one replica, with one heartbeat and one grace budget."""

    def __init__(
        self,
        *,
        schedulers: Iterable[Service] = (),
        workers: Iterable[Service] = (),
        grace: Duration | None = None,
    ) -> None:
        self._workers, self._schedulers = list(workers), list(schedulers)
        self._services = [*self._workers, *self._schedulers]
        longest = max((each._grace for each in self._services), default=0)
        self._grace = longest if grace is None else read_grace(grace)
        # The Nth worker and the Nth scheduler are one replica, if they keep the same time.
        for worker, scheduler in zip(self._workers, self._schedulers, strict=False):
            alike = worker._clock is scheduler._clock and worker._lease == scheduler._lease
            if alike and not scheduler._open:
                scheduler._heartbeat = worker._heartbeat

    def start(self) -> None:
        """Workers first, so that what a schedule enqueues finds one."""
        for service in self._services:
            service.start()

    def shutdown(self, grace: Duration | None = None) -> None:
        seconds = self._grace if grace is None else min(self._grace, read_grace(grace))
        stop([*self._schedulers, *self._workers], seconds)
