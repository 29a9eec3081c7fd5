"""Deletes old rows, one batch at a time. It has its own thread, so it delays nothing else."""

import math
from collections.abc import Iterator
from datetime import datetime

from .. import clock, conf
from ..store import db, pruning

#: The longest and shortest pause between pruning passes, in seconds. A short retention shortens the
#: pause, so that each pass stays small.
EVERY, _SOONEST = 300, 5


class Pruner:
    def __init__(self) -> None:
        self._due = -math.inf
        self._last_began: datetime | None = None
        self._began: datetime | None = None
        self._pass: Iterator[int] | None = None

    def poll(self) -> float:
        elapsed = clock.elapsed()
        # A generator cannot be resumed after it has raised. So clear `_pass` now, and put the
        # generator back only if its next step succeeds.
        steps, self._pass = self._pass, None
        if steps is None:
            if elapsed < self._due:
                return self._due - elapsed
            self._began, steps = db.now(), pruning.prune(self._last_began)
        if next(steps, None) is not None:
            self._pass = steps
            return 0.01
        pause = min(EVERY, max(_SOONEST, conf.settings().retention.finished.total_seconds() / 10))
        self._last_began, self._due = self._began, elapsed + pause
        if db.in_loop():
            db.connection().close()
        return pause

    def idle(self) -> bool:
        return self._pass is None and clock.elapsed() < self._due
