"""Tells this process's time, which tests can fake. For the database's, use `store.db.now()`."""

import time
from contextvars import ContextVar
from datetime import UTC, datetime
from threading import Event
from typing import Protocol


class Clock(Protocol):
    def now(self) -> datetime:
        """Return the current instant, as an aware datetime."""

    def wait(self, seconds: float, wake: Event) -> None:
        """Block until `seconds` have passed or `wake` is set. Returning early is allowed."""


class SystemClock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def wait(self, seconds: float, wake: Event) -> None:
        wake.wait(min(seconds, 3600))


class Stopped(SystemClock):
    """A fixed time, used in an isolated job's process when its replica has a custom clock."""

    def __init__(self, now: datetime) -> None:
        self._now = now

    def now(self) -> datetime:
        return self._now


SYSTEM = SystemClock()

#: The clock that was passed to the Scheduler or Worker running this code, or the system clock.
given: ContextVar[Clock] = ContextVar("zmsched_clock", default=SYSTEM)
#: The FakeClocks whose `with` blocks are open. The one entered last gives the time in all threads.
entered: list[Clock] = []


def current() -> Clock:
    clock = given.get()
    return entered[-1] if clock is SYSTEM and entered else clock


def elapsed(clock: Clock | None = None) -> float:
    """Return a reading in seconds for measuring durations, as `time.monotonic()` does."""
    clock = clock or current()
    return time.monotonic() if clock is SYSTEM else clock.now().timestamp()


def sleep(clock: Clock, began: float, seconds: float, wake: Event) -> None:
    """Wait until `wake` is set or `clock` is `seconds` past `began`.

    In case the clock stands still, the wait also ends after `seconds` of real time.
    """
    latest = time.monotonic() + seconds
    while not wake.is_set() and time.monotonic() < latest:
        if (left := began + seconds - elapsed(clock)) <= 0:
            return
        clock.wait(left, wake)
