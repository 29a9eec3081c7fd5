"""Tells the reruns that a fault explains from those that none does."""

import math
import time
from contextlib import contextmanager
from dataclasses import dataclass

#: In place of a process id: every process, and the Celery worker.
EVERYONE, CELERY = "everyone", "Celery"


@dataclass
class Touch:
    whom: int | str
    began: float
    ended: float = math.inf


class Touches:
    """When faults touched which process."""

    def __init__(self, margin):
        """A result may be unwritten for `margin` before a fault, and a claim in doubt after it."""
        self._margin, self._touches = margin, []
        self.replicas = set()

    @contextmanager
    def touching(self, whom):
        self._touches.append(touch := Touch(whom, time.time()))
        try:
            yield
        finally:
            touch.ended = time.time()

    def explains(self, pid, at):
        whom = (EVERYONE, pid if pid in self.replicas else CELERY)
        return any(
            each.whom in whom and each.began - self._margin <= at <= each.ended + self._margin
            for each in self._touches
        )
