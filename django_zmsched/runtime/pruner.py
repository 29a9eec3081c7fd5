"""Deletes old rows, one batch at a time. It has its own thread, so it delays nothing else."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from .. import clock, conf
from ..store import db, pruning
from ..store.bookmarks import horizon
from ..store.pruning import Part, Reach

#: The longest and shortest pause between pruning passes, in seconds. A short retention shortens the
#: pause, so that each pass stays small.
EVERY, _SOONEST = 300, 5
#: Even with `keep=0` a row stays for this many seconds, so that `Job.wait()` gets to see it done.
_LEAST_KEPT = 2
#: A pass starts from the oldest jobs again after this many seconds for each row that it would then
#: read in vain.
_REST_A_ROW = 0.001


class _Passes:
    """Repeats a pass over some tables, and remembers how far it has got."""

    def __init__(self, plan: Callable[[Reach], list[Part]]) -> None:
        self._plan, self._reach = plan, Reach()
        self.due = self._from_oldest_at = -math.inf
        self._parts: deque[Part] = deque()
        self._steps: Iterator[int] | None = None
        #: Under an old snapshot, the jobs that we have deleted are still in the indexes.
        self._deleted = 0

    def poll(self, pause: float) -> float:
        """Delete one batch if a pass is due or under way. Returns the seconds to the next call."""
        elapsed = clock.elapsed()
        if not self.is_under_way:
            if elapsed < self.due:
                return self.due - elapsed
            self._begin(elapsed)
            self.due = elapsed + pause
        while self.is_under_way:
            # If a part raises, it is left for the next pass, so that it cannot hold up the others.
            steps, self._steps = self._steps or self._parts.popleft()(), None
            if (deleted := next(steps, None)) is not None:
                self._steps, self._deleted = steps, self._deleted + deleted
                return 0.01
        return max(0.0, self.due - elapsed)

    def _begin(self, elapsed: float) -> None:
        self._deleted *= horizon.is_held()
        if elapsed >= self._from_oldest_at + (self._reach.spared + self._deleted) * _REST_A_ROW:
            self._reach, self._from_oldest_at = Reach(), elapsed
        self._parts.extend(self._plan(self._reach))

    @property
    def is_under_way(self) -> bool:
        return bool(self._steps or self._parts)


class Pruner:
    def __init__(self) -> None:
        #: The shortest `keep` among this replica's jobs, in seconds.
        self.shortest_keep = math.inf
        self._last_began: datetime | None = None
        self._kept, self._retained = _Passes(self._plan_kept), _Passes(self._plan_retained)

    def _plan_kept(self, reach: Reach) -> list[Part]:
        return [partial(pruning.jobs_with_keep, db.now() - timedelta(seconds=_LEAST_KEPT), reach)]

    def _plan_retained(self, reach: Reach) -> list[Part]:
        since, self._last_began = self._last_began, db.now()
        return pruning.parts(self._last_began, since, reach)

    def poll(self) -> float:
        finished = conf.settings().retention.finished.total_seconds()
        pause = min(
            self._kept.poll(min(EVERY, max(_LEAST_KEPT, self.shortest_keep / 10))),
            self._retained.poll(min(EVERY, max(_SOONEST, finished / 10))),
        )
        if pause > _LEAST_KEPT and db.in_loop():
            db.connection().close()
        return pause

    def idle(self) -> bool:
        now = clock.elapsed()
        return not any(e.is_under_way or now >= e.due for e in (self._kept, self._retained))
