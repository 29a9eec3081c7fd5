"""Health is judged by progress: by how long some work has been tried and has not got done."""

import math
import time


def hang_limit(lease: float) -> float:
    """How long one step of ours may take before it is said to hang."""
    return max(lease, 5)


class Progress:
    """The thread that does the work reports here. Any thread may ask."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        #: When the present run of failures began, when the last one was, and what it said.
        self._failures: tuple[float, float, str] | None = None

    def made(self) -> None:
        self._failures = None

    def failed(self, why: str) -> None:
        now, earlier = time.monotonic(), self._recent()
        self._failures = earlier[0] if earlier else now, now, why

    def lacking(self, not_before: float = -math.inf) -> str | None:
        """Why, if it has kept failing for a lease. Time up to `not_before` does not count."""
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
