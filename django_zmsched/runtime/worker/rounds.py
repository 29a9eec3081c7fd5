"""Remembers which of many queues have ready jobs, while each of them has one turn."""

import math
import time
from collections.abc import Mapping

from ... import conf
from ...store.records import Names

#: With up to this many queues, listing them all again is cheap.
_FEW = 8


class Round:
    """Listing the queues for every claim would make many queues cost the square of their number."""

    def __init__(self) -> None:
        self.queues: set[str] = set()
        self._turns, self._names, self._ends_at = 0, 0, -math.inf

    def begin(self, ready: Mapping[str, Names]) -> None:
        """Start a round, given the names that have ready jobs in each queue."""
        self.queues, self._turns = set(ready), len(ready) if len(ready) > _FEW else 0
        self._names = sum(len(names) for each in ready.values() for names in each)
        self._ends_at = time.monotonic() + conf.settings().poll_interval / 2

    def note_turn(self, queue: str, *, has_more: bool) -> None:
        self._turns -= 1
        if not has_more:
            self.queues.discard(queue)

    def serves(self, room: int) -> bool:
        """Whether to claim `room` jobs within this round. A large claim pays for a new list."""
        return self._turns > 0 and 0 < room < self._names and time.monotonic() < self._ends_at
