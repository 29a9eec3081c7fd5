"""Describes what can be wrong with a replica. Each part reports it through `problems()`."""

import math
import time
from enum import IntEnum
from typing import NamedTuple


class Severity(IntEnum):
    #: The cause is outside, such as a broker that is down, so only the admin and `status` show it.
    OUTSIDE = 1
    #: Some work has made no progress for a lease's length. At this level and above, /livez fails.
    STALLED = 2
    #: One of our threads is blocked. At this level and above, a supervisor replaces the process.
    HUNG = 3
    #: A handler is still running after its timeout and the grace period.
    STUCK = 4


class Problem(NamedTuple):
    severity: Severity
    text: str


def hang_limit(lease: float) -> float:
    """Return how many seconds one step of our own may take before it counts as hung."""
    return max(lease, 5)


class Streak:
    """Tracks consecutive failures of some work. One thread reports them, and any thread may ask."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        #: This holds the times of the first and the latest failure, and the latest one's message.
        self._failures: tuple[float, float, str] | None = None

    def ended(self) -> None:
        self._failures = None

    def failed(self, why: str) -> None:
        now, earlier = time.monotonic(), self._recent()
        self._failures = earlier[0] if earlier else now, now, why

    def lasting(self, not_before: float = -math.inf) -> str | None:
        """Return the last error if the work has failed for a lease after `not_before`."""
        if failures := self._recent():
            since, _, why = failures
            if time.monotonic() - max(since, not_before) > self._lease:
                return why
        return None

    def _recent(self) -> tuple[float, float, str] | None:
        """Return the failures, unless the last is so old that the work is no longer tried."""
        failures = self._failures
        if failures and time.monotonic() - failures[1] < 2 * hang_limit(self._lease):
            return failures
        return None
