"""What can be wrong with a replica. Every part reports it through one method, `problems()`."""

import math
import time
from enum import IntEnum
from typing import NamedTuple


class Severity(IntEnum):
    #: A restart would not help, as when a broker is down. The admin and `status` show it.
    OUTSIDE = 1
    #: Its work has made no progress for a lease. From here on, /livez fails.
    STALLED = 2
    #: One of our threads is blocked. From here on, a supervisor replaces the process.
    HUNG = 3
    #: A handler still runs, a grace after its timeout.
    STUCK = 4


class Problem(NamedTuple):
    severity: Severity
    text: str


def hang_limit(lease: float) -> float:
    """How long one step of ours may take before it is said to hang."""
    return max(lease, 5)


class Streak:
    """A run of failures of some work. The thread that does the work reports, and any may ask."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        #: When the present run of failures began, when the last one was, and what it said.
        self._failures: tuple[float, float, str] | None = None

    def ended(self) -> None:
        self._failures = None

    def failed(self, why: str) -> None:
        now, earlier = time.monotonic(), self._recent()
        self._failures = earlier[0] if earlier else now, now, why

    def lasting(self, not_before: float = -math.inf) -> str | None:
        """Say why, if the work has failed for a lease. Time before `not_before` is excused."""
        if failures := self._recent():
            since, _, why = failures
            if time.monotonic() - max(since, not_before) > self._lease:
                return why
        return None

    def _recent(self) -> tuple[float, float, str] | None:
        """Work that has not been tried for long is no longer wanted."""
        failures = self._failures
        if failures and time.monotonic() - failures[1] < 2 * hang_limit(self._lease):
            return failures
        return None
