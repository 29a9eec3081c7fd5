"""Tells the time in this process, or in tests a fake one. The database's is `store.db.now()`."""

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
    """A clock that stands still. An isolated job gets one if its replica was given a clock."""

    def __init__(self, now: datetime) -> None:
        self._now = now

    def now(self) -> datetime:
        return self._now


SYSTEM = SystemClock()

#: The clock given to the Scheduler or Worker that this code runs under.
given: ContextVar[Clock] = ContextVar("zmsched_clock", default=SYSTEM)
#: These are the FakeClocks whose `with` blocks are open. Every thread follows the last.
entered: list[Clock] = []


def current() -> Clock:
    clock = given.get()
    return entered[-1] if clock is SYSTEM and entered else clock


def elapsed(clock: Clock | None = None) -> float:
    """Return seconds from an arbitrary start. Setting the host's clock does not disturb them."""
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
