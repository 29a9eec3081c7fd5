"""What the passing of time does to jobs."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import NamedTuple

from django.db.models import Case, Value, When

from ..models import Batch, Job, Nudge
from . import changes, db, lifecycle

_JOB = Job._meta.db_table


class Agenda(NamedTuple):
    """When each chore is next due, if ever."""

    now: datetime
    promote: datetime | None
    expire: datetime | None
    recall: datetime | None
    admit: datetime | None
    close: datetime | None


def _earliest(column: str, source: str) -> str:
    return f"(SELECT {column} FROM {source} ORDER BY {column} LIMIT 1)"


def agenda() -> Agenda:
    """One query, so that an idle replica costs the same whatever features are in use."""
    return Agenda(
        *db.now_and(
            _earliest("next_attempt_at", f"{_JOB} WHERE state = 'pending' AND stage = 'later'"),
            _earliest("expires_at", f"{_JOB} WHERE state = 'pending' AND expires_at IS NOT NULL"),
            _earliest("next_attempt_at", f"{_JOB} WHERE state = 'published'"),
            _earliest("at", Nudge._meta.db_table),
            f"(SELECT created_at FROM {Batch._meta.db_table} WHERE state = 'open' LIMIT 1)",
        )
    )


@db.transactional
def promote(now: datetime) -> int:
    """Bring due jobs into the claim's index. Future ones stay out, so that they cost nothing."""
    due = db.rows(Job).filter(state="pending", stage="later", next_attempt_at__lte=now)
    ordered = db.unlocked(due).order_by("next_attempt_at")
    limit_keys = dict(ordered.values_list("pk", "limit_key")[: db.BATCH])
    stage = Case(When(limit_key=None, then=Value("ready")), default=Value("held"))
    db.rows(Job).filter(pk__in=limit_keys).update(stage=stage)
    changes.nudge(limit_keys.values(), now)
    return len(limit_keys)


def expire(now: datetime, names: Collection[str], end: Callable[[Job, datetime], object]) -> int:
    """Only for `names`: what follows an expiry is in the handler's code."""
    late = changes.jobs().filter(state="pending", expires_at__lte=now, name__in=names)
    return changes.sweep(late, end)


def recall(now: datetime) -> int:
    """Take back the messages that no worker of the fleet picked up."""
    overdue = changes.jobs().filter(state="published", next_attempt_at__lte=now)
    return changes.sweep(overdue, lifecycle.recall)
