"""Locks jobs for `lifecycle` to change, and writes them back."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

from django.db.models import QuerySet

from .. import limits
from ..models import Job, Nudge
from . import db, wakeups

_CHANGING = [
    "state",
    "reason",
    "stage",
    "token",
    "attempts",
    "crashes",
    "replica",
    "due_at",
    "next_attempt_at",
    "expires_at",
    "started_at",
    "finished_at",
    "key_scope",
    "dedupe_seconds",
    "limit_key",
    "result_json",
    "progress_json",
    "history_json",
    "error_type",
    "error",
]


def jobs() -> QuerySet[Job]:
    return db.rows(Job).defer("payload_json")


def save(changed: Sequence[Job], now: datetime, also: Sequence[str] = ()) -> None:
    db.update_each(changed, [*_CHANGING, *also])
    # Whatever the change was, it may have freed room under the job's limit.
    nudge((job.limit_key for job in changed), now)
    if any(job.state == "pending" or job.batch_id for job in changed):
        wakeups.announce()


def nudge(limit_keys: Iterable[str | None], at: datetime) -> None:
    if keys := {key for key in limit_keys if key}:
        db.rows(Nudge).bulk_create(
            Nudge(limit_key=key, limit_name=limits.name_of(key), at=at) for key in keys
        )
        wakeups.announce()


def sweep(candidates: QuerySet[Job], change: Callable[[Job, datetime], object]) -> int:
    """Change a batch of the matching jobs that nobody has locked."""
    # Look before locking: on SQLite a transaction that finds nothing still stops every writer.
    return _sweep(candidates, change) if candidates.exists() else 0


@db.transactional
def _sweep(candidates: QuerySet[Job], change: Callable[[Job, datetime], object]) -> int:
    locked, now = list(db.unlocked(candidates)[: db.BATCH]), db.now()
    for job in locked:
        change(job, now)
    save(locked, now)
    return len(locked)
