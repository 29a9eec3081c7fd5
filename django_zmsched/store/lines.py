"""The lines in which jobs wait: for their time, for room under a limit, and for a slot."""

from collections.abc import Collection
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

from ..declare.results import PENDING
from ..models import Job, LimitKey
from . import db

#: A line is a queue's name and a priority.
Line = tuple[str, int]
#: The order in which jobs get a slot.
IN_LINE = ("-priority", "next_attempt_at", "id")


def ready() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="ready")


def later() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="later")


def come_due(now: datetime, line: Line | None = None) -> QuerySet[Job]:
    """Return the jobs whose time has come and that are still to be promoted, earliest first."""
    due = later().filter(next_attempt_at__lte=now)
    if line is None:
        return due.order_by("next_attempt_at")
    return due.filter(queue=line[0], priority=line[1]).order_by("next_attempt_at", "id")


def ended_and_awaited(now: datetime) -> QuerySet[Job]:
    """Return the jobs whose end has yet to be delivered to a parent or a batch."""
    ended = db.rows(Job).filter(awaited_at__lte=now, finished_at__isnull=False)
    return ended.exclude(result_json=PENDING)


def _line(key: str | OuterRef, ordered: bool) -> QuerySet[Job]:
    pending = db.rows(Job).filter(limit_key=key, state="pending")
    if ordered:  # The first job may be waiting to retry, and then no other passes it.
        return pending.order_by("due_at", "id")
    return pending.filter(stage="held").order_by(*IN_LINE)


def _first(keys: Collection[str], ordered: bool, column: str) -> dict[str, Any]:
    """Return a column of the job that is next under each key, or None where there is no job."""
    first: Any = Subquery(_line(OuterRef("pk"), ordered).values(column)[:1])
    if ordered:
        begun = db.rows(Job).filter(pk=OuterRef("holder_id"), checkpoints__isnull=False)
        begun = begun.filter(limit_key=OuterRef("pk"), state="pending")
        first = Coalesce(Subquery(begun.values(column)), first)
    return dict(
        db.rows(LimitKey).filter(pk__in=keys).annotate(first=first).values_list("pk", "first")
    )


def first_in_order(key: str) -> Any:
    """Return the id of the pending job that is next under an ordered key, or None."""
    return _first([key], True, "id").get(key)


def lock_first(key: str, ordered: bool, most: int) -> list[UUID]:
    """Lock a key's next held jobs. A locked job is passed over, unless the limit is ordered."""
    line = _line(key, ordered)
    if ordered:
        line = db.rows(Job).filter(pk=first_in_order(key), state="pending", stage="held")
    return list(db.lock_available(line).values_list("pk", flat=True)[:most])


def holding(keys: Collection[str], ordered: bool) -> list[str]:
    """Return the keys whose next job waits for nothing but room."""
    return [key for key, stage in _first(keys, ordered, "stage").items() if stage == "held"]
