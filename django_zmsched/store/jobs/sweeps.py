"""What the passing of time does to jobs."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import NamedTuple

from django.db.models import QuerySet

from ...models import AdmissionRequest, Batch, InboxItem, Job
from .. import db, faults
from . import changes, damage, lifecycle

_JOB = Job._meta.db_table
_AWAITED = "awaited_at IS NOT NULL AND finished_at IS NOT NULL"


class Agenda(NamedTuple):
    """When each kind of housekeeping is next due, if ever."""

    now: datetime
    promote: datetime | None
    expire: datetime | None
    recall: datetime | None
    admit: datetime | None
    #: When some batch that is still open was started.
    open_batch: datetime | None
    deliver: datetime | None
    wake: datetime | None


def _earliest(column: str, source: str) -> str:
    return f"(SELECT {column} FROM {source} ORDER BY {column} LIMIT 1)"


def agenda() -> Agenda:
    """One query, so that an idle replica costs the same whatever features are in use."""
    try:
        return _read_agenda()
    except Exception as error:
        if not faults.is_bad_row(error):
            raise
        # One of the dates cannot be read. Each task finds out for itself whether it has work.
        return Agenda(*[db.now()] * len(Agenda._fields))


def _read_agenda() -> Agenda:
    return Agenda(
        *db.now_and(
            _earliest("next_attempt_at", f"{_JOB} WHERE state = 'pending' AND stage = 'later'"),
            _earliest("expires_at", f"{_JOB} WHERE state = 'pending' AND expires_at IS NOT NULL"),
            _earliest("next_attempt_at", f"{_JOB} WHERE state = 'published'"),
            _earliest("at", AdmissionRequest._meta.db_table),
            f"(SELECT created_at FROM {Batch._meta.db_table} WHERE state = 'open' LIMIT 1)",
            _earliest("awaited_at", f"{_JOB} WHERE {_AWAITED}"),
            _earliest("notice_at", f"{InboxItem._meta.db_table} WHERE notice_at IS NOT NULL"),
        )
    )


def sweep(candidates: QuerySet[Job], step: str, change: Callable[[Job, datetime], object]) -> int:
    """Change a batch of the matching jobs that nobody has locked. Returns how many."""

    @db.transactional
    def change_all(jobs: QuerySet[Job]) -> int:
        locked, now = list(db.lock_available(jobs)[: db.BATCH]), db.now()
        for job in locked:
            change(job, now)
        changes.save(locked, now)
        return len(locked)

    # Look before locking: on SQLite a transaction that finds nothing still stops every writer.
    return damage.contain(candidates, step, change_all) if candidates.exists() else 0


def expire(now: datetime, names: Collection[str], end: Callable[[Job, datetime], object]) -> int:
    """Only for `names`: what follows an expiry is in the handler's code."""
    late = changes.jobs().filter(state="pending", expires_at__lte=now, name__in=names)
    return sweep(late, "marked as expired", end)


def recall(now: datetime) -> int:
    """Take back the messages that no worker picked up."""
    overdue = changes.jobs().filter(state="published", next_attempt_at__lte=now)
    return sweep(overdue, "taken back from the broker", lifecycle.recall)
