"""Remembers when this replica could not fire schedules, to explain the instants that it misses."""

import time
from collections import deque
from collections.abc import Collection
from datetime import datetime, timedelta

from ... import conf
from ...models.schedules import Cause
from ...store import db, faults
from ...store.schedules import attendance
from ..heartbeat import Heartbeat


class Lapses:
    """The periods in which a running replica fired nothing, or left one schedule alone."""

    def __init__(self) -> None:
        #: When this replica began to fire schedules, by the database's clock.
        self.here_since: datetime | None = None
        self._started = time.monotonic()
        self._looked_at: datetime | None = None
        #: How many looks have met a database outage since the last one that succeeded.
        self._failures = 0
        self._silences = deque[Cause](maxlen=10)
        #: For each schedule, the last rest after a lost lease, and the last wait for its lease.
        self.rests: dict[str, Cause] = {}
        self.refusals: dict[str, Cause] = {}

    def begin_look(self, now: datetime, heartbeat: Heartbeat) -> None:
        """Note that the replica looks for due schedules, and whether it should have sooner."""
        if self.here_since is None:
            self.here_since = now
            if heartbeat.outage.reachable_since > self._started:
                self.here_since -= timedelta(seconds=time.monotonic() - self._started)
                self._silences.append(Cause("no-database", self.here_since, now, heartbeat.name))
        elif self._looked_at:
            late = (now - self._looked_at).total_seconds() - conf.settings().poll_interval
            if late > 1:
                # One failure proves no outage: a frozen process also wakes to a dead connection.
                kind = "no-database" if self._failures > 1 else "stalled"
                self._silences.appendleft(Cause(kind, self._looked_at, now, heartbeat.name))

    def end_look(self, now: datetime) -> None:
        self._looked_at, self._failures = now, 0

    def note_failure(self, error: Exception) -> None:
        self._failures += faults.is_outage(error)

    def depart(self, replica: str, schedules: Collection[str], ago: float) -> None:
        """Record that this replica stopped firing `ago` seconds ago. It may be started again."""
        if self.here_since:
            attendance.depart(replica, schedules, db.now() - timedelta(seconds=ago), died=False)
        self.here_since, self._looked_at, self._started = None, None, time.monotonic()

    def of(self, schedule: str) -> list[Cause]:
        """Return the periods that may explain a schedule's missed instant, the best cause first."""
        own = self.rests.get(schedule), self.refusals.get(schedule)
        return [*self._silences, *filter(None, own)]
