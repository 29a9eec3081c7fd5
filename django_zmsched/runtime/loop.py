"""A thread that calls `poll()`, waits as long as that asks, and outlives any error."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext

from django.db import Error

from .. import clock as clocks
from ..clock import Clock
from . import links

logger = logging.getLogger("django_zmsched")


class Outage:
    """Shared by a replica's loops, so that one outage is one line in the log."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failing: set[str] = set()

    def failed(self, loop: str, error: Exception) -> None:
        with self._lock:
            first, new = not self._failing, loop not in self._failing
            self._failing.add(loop)
        if first and isinstance(error, Error):
            cause = " ".join(str(error).split()[:40]) or type(error).__name__
            logger.warning("The database is unavailable, and will be retried: %s", cause)
        elif new and not isinstance(error, Error):
            logger.error("The %s loop failed, and will be retried", loop, exc_info=error)

    def recovered(self, loop: str) -> None:
        with self._lock:
            last = self._failing == {loop}
            self._failing.discard(loop)
        if last:
            logger.info("Working again")


class Loop:
    def __init__(
        self,
        name: str,
        poll: Callable[[], float],
        *,
        clock: Clock,
        lease: float,
        outage: Outage,
        wake: threading.Event | None = None,
        database: bool = True,
    ) -> None:
        self.name = name
        self.wake = wake or threading.Event()
        #: Set while its turns fail.
        self.error: Exception | None = None
        self._poll, self._clock, self._lease, self._outage = poll, clock, lease, outage
        self._database = database
        self._turning_since: float | None = None
        self._worked_at = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"zmsched-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.wake.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def hangs(self) -> bool:
        since = self._turning_since
        if not self._thread.is_alive():
            return not self._stopping.is_set()
        return since is not None and time.monotonic() - since > max(self._lease, 5)

    def keeps_failing(self) -> bool:
        return self.error is not None and time.monotonic() - self._worked_at > self._lease

    def _run(self) -> None:
        clocks.given.set(self._clock)
        link = links.install("loop", self._lease) if self._database else None
        failures = 0
        while True:
            self.wake.clear()
            if self._stopping.is_set():
                break
            clock = clocks.current()
            began, self._turning_since = clocks.elapsed(clock), time.monotonic()
            try:
                with links.guarded(link) if link else nullcontext():
                    delay = self._poll()
            except Exception as error:
                failures += 1
                if link:
                    # Even if it still answers: after a failover, it may no longer take writes.
                    links.drop(link)
                self._turning_since = None
                self._back_off(error, failures)
                continue
            if link:
                link.queries_log.clear()
            if failures:
                self._outage.recovered(self.name)
            failures, self.error, self._turning_since = 0, None, None
            self._sleep(clock, began, delay)
            self._worked_at = time.monotonic()
        if link:
            links.drop(link)

    def _back_off(self, error: Exception, failures: int) -> None:
        # A connection that died while it was idle is no outage, unless a new one fails too.
        if failures > 1 or not isinstance(error, Error):
            self.error = error
            self._outage.failed(self.name, error)
            pause = min(0.025 * 2 ** min(failures, 10), 2, self._lease / 8)
            self._stopping.wait(pause * random.uniform(0.5, 1))

    def _sleep(self, clock: Clock, began: float, delay: float) -> None:
        if clock is clocks.SYSTEM:
            if delay > 0:
                clock.wait(delay, self.wake)
        else:
            # From the start of the turn, or an advance of the clock during it would be missed.
            clocks.sleep(clock, began, delay, self.wake)
