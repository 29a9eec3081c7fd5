"""Time as the loops see it. The database's own time is `store.db.now()`."""

import time
from contextvars import ContextVar
from datetime import UTC, datetime
from threading import Event
from typing import Protocol


class Clock(Protocol):
    def now(self) -> datetime:
        """The current instant, aware."""

    def wait(self, seconds: float, wake: Event) -> None:
        """Block until `seconds` have passed or `wake` is set. Returning early is allowed."""


class SystemClock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def wait(self, seconds: float, wake: Event) -> None:
        wake.wait(min(seconds, 3600))


class Stopped(SystemClock):
    """What an isolated job has of a clock that was given to its replica."""

    def __init__(self, now: datetime) -> None:
        self._now = now

    def now(self) -> datetime:
        return self._now


SYSTEM = SystemClock()

#: The clock given to the Scheduler or Worker that this code runs under.
given: ContextVar[Clock] = ContextVar("zmsched_clock", default=SYSTEM)
#: The FakeClocks that are entered, which every thread follows.
entered: list[Clock] = []


def current() -> Clock:
    clock = given.get()
    return entered[-1] if clock is SYSTEM and entered else clock


def elapsed(clock: Clock | None = None) -> float:
    """Seconds from an arbitrary start, which a step of the host's clock does not disturb."""
    clock = clock or current()
    return time.monotonic() if clock is SYSTEM else clock.now().timestamp()


def sleep(clock: Clock, began: float, seconds: float, wake: Event) -> None:
    """Until the clock is `seconds` past `began`; or as long in real time, if it stands still."""
    latest = time.monotonic() + seconds
    while not wake.is_set() and time.monotonic() < latest:
        if (left := began + seconds - elapsed(clock)) <= 0:
            return
        clock.wait(left, wake)
