"""Queries for pending jobs, which wait for their time, for a limit or for a worker."""

from collections.abc import Collection
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

from ..declare.results import PENDING
from ..models import InboxItem, Job, LimitKey
from . import db
from .bookmarks import indexes, looks

#: A queue's name and a priority, which together select a group of waiting jobs.
Line = tuple[str, int]
#: The order in which ready jobs are claimed.
IN_LINE = ("-priority", "next_attempt_at", "id")


def ready() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="ready")


def later() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="later")


def come_due(now: datetime, line: Line | None = None) -> QuerySet[Job]:
    """Return the jobs whose time has come but whose stage is still `later`, earliest first."""
    due = later().filter(looks.past_the_dead(indexes.LATER), next_attempt_at__lte=now)
    if line is None:
        return due.order_by("next_attempt_at")
    return due.filter(queue=line[0], priority=line[1]).order_by("next_attempt_at", "id")


def ended_and_awaited(now: datetime) -> QuerySet[Job]:
    """Return the finished jobs whose waiting parent or batch has not been told yet."""
    ended = db.rows(Job).filter(awaited_at__lte=now, finished_at__isnull=False)
    return ended.filter(looks.past_the_dead(indexes.AWAITED)).exclude(result_json=PENDING)


def noticed(now: datetime) -> QuerySet[InboxItem]:
    """Return the inbox rows that ask housekeeping to look at their job or batch by now."""
    return db.rows(InboxItem).filter(looks.past_the_dead(indexes.NOTICES), notice_at__lte=now)


def _line(key: str | OuterRef, ordered: bool) -> QuerySet[Job]:
    pending = db.rows(Job).filter(limit_key=key, state="pending")
    if ordered:  # Include jobs that wait to retry, since no later job may overtake them.
        return pending.order_by("due_at", "id")
    return pending.filter(stage="held").order_by(*IN_LINE)


def _first(keys: Collection[str], ordered: bool, column: str) -> dict[str, Any]:
    """Return `column` of the next job under each limit key, or None where there is no job."""
    first: Any = Subquery(_line(OuterRef("pk"), ordered).values(column)[:1])
    if ordered:
        begun = db.rows(Job).filter(pk=OuterRef("holder_id"), checkpoints__isnull=False)
        begun = begun.filter(limit_key=OuterRef("pk"), state="pending")
        first = Coalesce(Subquery(begun.values(column)), first)
    return dict(
        db.rows(LimitKey).filter(pk__in=keys).annotate(first=first).values_list("pk", "first")
    )


def first_in_order(key: str) -> Any:
    """Return the id of the pending job that is next under this key of an ordered limit, or None."""
    return _first([key], True, "id").get(key)


def lock_first(key: str, ordered: bool, most: int) -> list[UUID]:
    """Lock and return the ids of the next `most` jobs that a limit key holds back."""
    # A job that somebody else has locked is skipped. Under an ordered limit, none may overtake it.
    line = _line(key, ordered)
    if ordered:
        line = db.rows(Job).filter(pk=first_in_order(key), state="pending", stage="held")
    return list(db.lock_available(line).values_list("pk", flat=True)[:most])


def holding(keys: Collection[str], ordered: bool) -> list[str]:
    """Return the limit keys whose next job is due, and waits only for the limit."""
    return [key for key, stage in _first(keys, ordered, "stage").items() if stage == "held"]
