"""A loop is a thread with its own database connection, which calls some functions repeatedly."""

import math
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from .. import clock as clocks
from .. import compat
from ..clock import Clock
from ..common import threads
from ..common.health import Problem, Severity, Streak, hang_limit
from ..common.logs import logger
from ..execution.runners.slot_threads import SlotThreads
from ..store import connections, faults


class Outage:
    """Tracks a database outage for all of a replica's loops, so that it is logged only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._affected: set[str] = set()
        #: The monotonic time since which all of the heartbeat's writes have succeeded. It is
        #: infinite while they fail. Only the heartbeat sets it.
        self.reachable_since = -math.inf

    def hit(self, duty: str, error: BaseException) -> None:
        with self._lock:
            first = not self._affected
            self._affected.add(duty)
        if first:
            cause = " ".join(str(error).split()[:40]) or type(error).__name__
            logger.warning("The database is unavailable, and will be retried: %s", cause)

    def passed(self, duty: str) -> None:
        with self._lock:
            last = self._affected == {duty}
            self._affected.discard(duty)
        if last:
            logger.info("Working again")


class Duty:
    """A function that a loop calls repeatedly. `poll()` returns the seconds until its next call.

    If it raises, it is tried again after a pause, and the loop's other duties go on meanwhile.
    """

    def __init__(self, name: str, poll: Callable[[], float]) -> None:
        self.name, self.poll = name, poll
        #: The error from the last call of `poll`, or None if that call succeeded.
        self.error: BaseException | None = None
        self.in_outage = False
        self.failures = 0
        self.retry_at = -math.inf
        self.streak: Streak | None = None


class Loop:
    def __init__(
        self,
        name: str,
        duties: Sequence[Duty],
        *,
        clock: Clock,
        lease: float,
        outage: Outage,
        wake: threading.Event | None = None,
        database: bool = True,
        alias: str | None = None,
        spacing: float = 0,
    ) -> None:
        """Start the loop's thread, which calls each duty once per pass.

        After a sleep, even one that `wake` cuts short, the next pass starts at least `spacing`
        seconds after the start of the previous one.
        """
        self.name, self.duties = name, duties
        self.wake = wake or threading.Event()
        self._clock, self._lease, self._outage = clock, lease, outage
        self._database, self._alias, self._spacing = database, alias, spacing
        #: The monotonic time by which the thread should next be active. If that is long past, the
        #: loop is reported as hung.
        self._expected_at = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threads.keep_running(name, self._run)

    def stop(self) -> None:
        self._stopping.set()
        self.wake.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    @property
    def error(self) -> BaseException | None:
        return next((duty.error for duty in self.duties if duty.error is not None), None)

    def problems(self) -> Iterator[Problem]:
        late = time.monotonic() - self._expected_at > hang_limit(self._lease)
        if (late or not self._thread.is_alive()) and not self._stopping.is_set():
            yield Problem(Severity.HUNG, f"the {self.name} loop hangs")
        for duty in self.duties:
            # Failures during a database outage are not this replica's fault. So count them only
            # from the time at which the heartbeat could reach the database again.
            excused_until = self._outage.reachable_since if duty.in_outage else -math.inf
            if (streak := duty.streak) and (why := streak.lasting(excused_until)):
                yield Problem(Severity.STALLED, f"{duty.name} keeps failing ({why})")

    def _run(self) -> None:
        clocks.given.set(self._clock)
        connection = (
            connections.install("loop", self._lease, self._alias) if self._database else None
        )
        try:
            while True:
                self.wake.clear()
                if self._stopping.is_set():
                    return
                clock, began_at = clocks.current(), time.monotonic()
                began = clocks.elapsed(clock)
                delay = min(self._do(duty, connection) for duty in self.duties)
                if connection:
                    compat.forget_queries(connection)
                if delay > 0:
                    self._sleep(clock, began, min(delay, 3600))
                    if (early := began_at + self._spacing - time.monotonic()) > 0:
                        time.sleep(early)
        finally:
            if connection:
                compat.discard(connection)

    def _do(self, duty: Duty, connection: Any) -> float:
        now = self._expected_at = time.monotonic()
        if now < duty.retry_at:
            return duty.retry_at - now
        try:
            with connections.guarded(connection) if connection else nullcontext():
                delay = duty.poll()
        except BaseException as error:
            if connection:
                # Drop the connection: after a failover, its server may answer but be read-only.
                compat.discard(connection)
            pause = self._note_failure(duty, error)
            # We keep the error, so clear its frames: a cursor in them would keep SQLite locked.
            traceback.clear_frames(error.__traceback__)
            return pause
        if duty.failures:
            duty.failures, duty.error, duty.streak = 0, None, None
            self._outage.passed(duty.name)
        return delay

    def _note_failure(self, duty: Duty, error: BaseException) -> float:
        """Log and count a duty's failure, and return the pause before its next try."""
        was_logged = duty.error is not None and not duty.in_outage
        duty.failures, duty.in_outage = duty.failures + 1, faults.is_outage(error)
        if duty.in_outage and duty.failures == 1:
            return 0  # Retry at once, since the connection may only have died while idle.
        if duty.in_outage:
            self._outage.hit(duty.name, error)
            SlotThreads.free_connections()
        elif not was_logged:
            logger.error("%s failed, and will be retried", duty.name.capitalize(), exc_info=error)
        duty.error, duty.streak = error, duty.streak or Streak(self._lease)
        duty.streak.failed(faults.summary(error))
        pause = min(0.025 * 2 ** min(duty.failures, 10), 2, self._lease / 8) * random.uniform(
            0.5, 1
        )
        duty.retry_at = time.monotonic() + pause
        return float(pause)

    def _sleep(self, clock: Clock, began: float, delay: float) -> None:
        self._expected_at = time.monotonic() + delay
        if clock is clocks.SYSTEM:
            clock.wait(delay, self.wake)
        else:
            # Count from the start of this pass, in case a test advanced the clock during it.
            clocks.sleep(clock, began, delay, self.wake)
