"""The jobs that a worker has claimed and not yet finished, and how many more it should claim."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from ..store.lifecycle import START_WITHIN
from .attempt import Attempt

#: Claim ahead this many seconds of work, at the measured pace, and at most so many jobs.
AHEAD, MOST_AHEAD = 0.1, 3000
#: A job that has waited this long shows that the pace has dropped.
OVERDUE = 0.3


class Backlog:
    """A `slots.Source`. It takes no lock, which would cost slots more than a no-op job does."""

    def __init__(
        self, slots: int, hand_back: Callable[[Attempt], object], running_low: Callable[[], object]
    ) -> None:
        self.slots = slots
        self.unfinished: set[Attempt] = set()
        #: `running_low` is called when a job ends and no more than this many are unfinished.
        self.low_water: float = -1
        self.closed = False
        self._hand_back, self._running_low = hand_back, running_low
        self._waiting: SimpleQueue[tuple[Attempt, float] | None] = SimpleQueue()
        #: The last job of each claim, and when it was claimed.
        self._claims: deque[tuple[Attempt, float]] = deque()
        self._quick = self._quick_seen = 0
        self._pace, self._paced_at = 0.0, time.monotonic()

    def put(self, attempts: list[Attempt]) -> None:
        now = time.monotonic()
        self.unfinished.update(attempts)
        for attempt in attempts:
            self._waiting.put((attempt, now))
        self._claims.extend((last, now) for last in attempts[-1:])

    def take(self, wait: bool) -> Attempt | None:
        while wait or not self._waiting.empty():
            try:
                entry = self._waiting.get(wait)
            except Empty:
                break
            if entry is None:
                self._waiting.put(None)  # For the next slot.
                break
            attempt, claimed_at = entry
            # After a freeze, the job may long have been given to another replica.
            if not self.closed and time.monotonic() - claimed_at < START_WITHIN:
                return attempt
            self._give_up(attempt)
        return None

    def finish(self, attempt: Attempt) -> None:
        self.unfinished.discard(attempt)
        if attempt.began and attempt.ended and attempt.ended - attempt.began < AHEAD:
            self._quick += 1
        if len(self.unfinished) <= self.low_water:
            self.low_water = -1
            self._running_low()

    def ahead(self) -> int:
        """How many quick jobs end in `AHEAD` seconds, by a moving average."""
        now, quick = time.monotonic(), self._quick
        periods = max(now - self._paced_at, 1e-6) / AHEAD
        kept = math.exp(-periods)
        self._pace = self._pace * kept + (quick - self._quick_seen) / periods * (1 - kept)
        self._paced_at, self._quick_seen = now, quick
        return min(int(self._pace), MOST_AHEAD)

    def shed_overdue(self) -> float:
        """Hand back what waits, if any has waited too long. Returns when to look again."""
        while self._claims and (self._claims[0][0].began or self._claims[0][0].verdict):
            self._claims.popleft()
        if not self._claims:
            return math.inf
        left = self._claims[0][1] + OVERDUE - time.monotonic()
        if left > 0:
            return left
        self._claims.clear()
        self._pace = 0
        self.shed()
        return math.inf

    def shed(self) -> None:
        for attempt in self._drained():
            self._give_up(attempt)

    def end_slots(self) -> None:
        self._waiting.put(None)

    def _give_up(self, attempt: Attempt) -> None:
        self._hand_back(attempt)
        self.finish(attempt)

    def _drained(self) -> Iterator[Attempt]:
        try:
            while entry := self._waiting.get_nowait():
                yield entry[0]
        except Empty:
            return
        self.end_slots()
