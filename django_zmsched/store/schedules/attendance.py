"""Finds out when no replica was running a schedule, also after the replicas' rows have gone."""

from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cached_property

from ...models import Departure, Replica, Schedule
from ...models.schedules import Cause
from .. import db

#: The departure from all stored schedules has this name, since any scheduler fires them all.
_STORED = ""
#: A replica beats every five seconds, or third of its lease. After two misses it counts as gone.
_SILENCE = timedelta(seconds=10)


@db.retried
def depart(replica: str, schedules: Collection[str], at: datetime, *, died: bool) -> None:
    """Record that a replica stopped firing these schedules, and the stored ones, at `at`."""
    facts = {"replica": replica, "at": at, "died": died}
    for some in db.slices(sorted({_STORED, *schedules})):
        first = [Departure(schedule=name, **facts) for name in some]
        db.rows(Departure).bulk_create(first, ignore_conflicts=True)
        db.rows(Departure).filter(schedule__in=some, at__lt=at).update(**facts)


def fate_of(replica: str, schedule: str, now: datetime) -> Cause:
    """Return what became of a replica that has left a run of this schedule unfinished."""
    if row := db.rows(Replica).filter(name=replica).only("beat_at", "expires_at").first():
        return Cause("expired") if _beats(row, now) else Cause("died", row.beat_at)
    if gone := db.rows(Departure).filter(schedule=schedule, replica=replica).first():
        return Cause("died" if gone.died else "shut-down", gone.at)
    return Cause("gone")


def fires(replica: Replica, row: Schedule) -> bool:
    """Whether the replica is one of those that fire this schedule."""
    declared = replica.serves.get("schedules")
    return declared is not None and (row.stored or any(name in declared for name in _names(row)))


def _names(row: Schedule) -> tuple[str, ...]:
    return (_STORED,) if row.stored else (row.name, *row.aliases)


def _beats(replica: Replica, now: datetime) -> bool:
    lease = replica.expires_at - replica.beat_at
    return bool(now - replica.beat_at <= min(_SILENCE, lease * 2 / 3))


class Attendance:
    """The replicas that are running and those that have gone. Each table is read on first use."""

    def __init__(self, now: datetime, here_since: datetime | None = None) -> None:
        """A replica that asks gives `here_since`, the time at which it began to fire schedules."""
        self.now, self.here_since = now, here_since or now
        self._departures: dict[tuple[str, ...], list[Departure]] = {}

    @cached_property
    def _replicas(self) -> list[Replica]:
        return list(db.rows(Replica).defer("progress", "trouble"))

    def is_running(self, replica: str | None) -> bool:
        return any(each.name == replica and _beats(each, self.now) for each in self._replicas)

    def absence(
        self, row: Schedule, after: datetime, last_fired: datetime | None = None
    ) -> Cause | None:
        """Return the last period in which no replica ran the schedule, if it ended after `after`.

        If the last replica has left no trace, as one of release 1.1, the period begins at the
        schedule's last firing.
        """
        if after > self.here_since:
            return None
        own = [each for each in self._replicas if fires(each, row)]
        running = [each for each in own if _beats(each, self.now)]
        until = min([self.here_since, *(each.started_at for each in running)])
        if after > until:
            return None
        silent = [
            Departure(replica=each.name, at=each.beat_at, died=True)
            for each in own
            if each not in running
        ]
        last = max([*silent, *self._departed(row)], key=lambda each: each.at, default=None)
        if last is None or (last_fired and last_fired > last.at + _SILENCE):
            return Cause("no-replica", last_fired, until)
        kind = "last-died" if last.died else "last-shut-down"
        since = max(last.at, last_fired or last.at)  # It may have fired after its last beat.
        return Cause(kind, since, until, last.replica) if since < until else None

    def _departed(self, row: Schedule) -> list[Departure]:
        # Read this after the replicas. A departure is written before its replica's row is deleted,
        # so one of the two reads sees every replica.
        if (names := _names(row)) not in self._departures:
            self._departures[names] = list(db.rows(Departure).filter(schedule__in=names))
        return self._departures[names]
