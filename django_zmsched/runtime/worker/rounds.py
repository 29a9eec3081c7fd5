"""Remembers which of many queues have ready jobs, while each of them has one turn."""

import math
import time
from collections.abc import Collection

from ... import conf

#: With up to this many queues, listing them all again is cheap.
_FEW = 8


class Round:
    """Listing the queues for every claim would make many queues cost the square of their number."""

    def __init__(self) -> None:
        self.queues: set[str] = set()
        self._turns, self._ends_at = 0, -math.inf

    def begin(self, queues: Collection[str]) -> None:
        self.queues, self._turns = set(queues), len(queues) if len(queues) > _FEW else 0
        self._ends_at = time.monotonic() + conf.settings().poll_interval / 2

    def note_turn(self, queue: str, *, has_more: bool) -> None:
        self._turns -= 1
        if not has_more:
            self.queues.discard(queue)

    @property
    def goes_on(self) -> bool:
        return self._turns > 0 and time.monotonic() < self._ends_at
