"""Describes what can be wrong with a replica.

The replica's components each have a `problems()` method, which returns these descriptions.
"""

import math
import time
from enum import IntEnum
from typing import NamedTuple


class Severity(IntEnum):
    #: The cause is external, such as a broker outage. Only the admin and `zmsched status` show it.
    OUTSIDE = 1
    #: Some work has been failing for LEASE seconds. From this level up, the /livez probe fails.
    STALLED = 2
    #: One of our threads is blocked. At this level and above, a supervisor replaces the process.
    HUNG = 3
    #: A handler is still running after its timeout and the grace period.
    STUCK = 4


class Problem(NamedTuple):
    severity: Severity
    text: str


def hang_limit(lease: float) -> float:
    """Return how many seconds one of our threads may spend on a step before it counts as hung."""
    return max(lease, 5)


class Streak:
    """Tracks consecutive failures of some work. One thread writes to it, and any may read it."""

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
        """Return the latest error message if the failures have lasted longer than a lease.

        Any time before `not_before` does not count.
        """
        if failures := self._recent():
            since, _, why = failures
            if time.monotonic() - max(since, not_before) > self._lease:
                return why
        return None

    def _recent(self) -> tuple[float, float, str] | None:
        """Return the recorded failures, or None if there has been no recent one.

        If the latest failure is old, we assume that the work is no longer being attempted.
        """
        failures = self._failures
        if failures and time.monotonic() - failures[1] < 2 * hang_limit(self._lease):
            return failures
        return None
