"""Queries for pending jobs, which wait for their time, for a limit or for a worker."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import F, OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce, Length

from ..declare.limits import Filing
from ..declare.results import PENDING
from ..models import InboxItem, Job, LimitKey
from ..models.jobs import CLAIMABLE
from . import db
from .bookmarks import indexes, looks
from .records import Head

#: A queue's name and a priority, which together select a group of waiting jobs.
Line = tuple[str, int]
#: The order in which ready jobs are claimed.
IN_LINE = ("-priority", "next_attempt_at", "id")
#: About how many bytes a claim of the job has to fetch.
SIZE = Length("payload_json") + Coalesce(Length("metadata_json"), 0)


def ready() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending", stage="ready")


def in_turn() -> QuerySet[Job]:
    """Return the claimable jobs that have a fair key."""
    return db.rows(Job).filter(state="pending", stage="turn")


def claimable(column: str, queue: str | None = None) -> list[list[str]]:
    """Return a column's distinct values among the ready jobs, and among those with a fair key."""
    # One statement finds the first of each, so that fair keys cost nothing where there are none.
    firsts = (
        f"(SELECT {column} FROM {Job._meta.db_table} WHERE state = 'pending' AND stage = '{stage}' "
        f"{'AND queue = %s' if queue else ''} ORDER BY {column} LIMIT 1)"
        for stage in CLAIMABLE
    )
    params = [queue, queue] if queue else []
    found = db.vendor().row_by_index(db.connection(), f"SELECT {', '.join(firsts)}", params)
    kinds = (jobs.filter(queue=queue) if queue else jobs for jobs in (ready(), in_turn()))
    return [
        [] if first is None else [first, *db.distinct(jobs, column, after=first)]
        for jobs, first in zip(kinds, found, strict=True)
    ]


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


def lock_held(key: str, ordered: bool) -> QuerySet[Job]:
    """Return a query that locks the jobs which a line holds back, in order."""
    # A job that somebody else has locked is skipped. Under an ordered limit, none may overtake it.
    line = _line(key, ordered)
    if ordered:
        line = db.rows(Job).filter(pk=first_in_order(key), state="pending", stage="held")
    return db.lock_available(line)


def lock_first(key: str, ordered: bool, most: int) -> list[UUID]:
    return list(lock_held(key, ordered).values_list("pk", flat=True)[:most])


def blocked(key: str | OuterRef) -> QuerySet[Job]:
    """Return the first job of each line that waits for room under this limit key, in order."""
    held = db.rows(Job).filter(state="pending", stage="held", blocked_by=key)
    return held.order_by("-priority", "blocked_at", "id")


def earlier_calls(ids: Sequence[str]) -> dict[str, list[UUID]]:
    """Map debounced jobs to the unfinished ones of their key that are due sooner in other lines."""
    digests = db.rows(Job).filter(pk__in=ids).values("key_digest")
    same = db.rows(Job).filter(key_digest__in=digests, debounce_key__isnull=False, finished_at=None)
    rows = same.order_by("due_at", "id").values_list("id", "limit_key", "limit_keys_json")
    before, found = defaultdict[str | None, dict[UUID, str]](dict), {}
    for id, line, keys_json in rows:
        # Names are not compared, since a renamed job keeps the limit key of its earlier calls.
        own = before[Filing(line, keys_json).debounce]
        found[str(id)] = [other for other, its_line in own.items() if its_line != line]
        own[id] = line
    return {id: found[id] for id in ids if found.get(id)}


def heads(jobs: QuerySet[Job], most: int) -> list[Head]:
    rows = jobs.values_list(-F("priority"), *Head._fields[1:])[:most]
    return [Head(rank, at, str(id), *rest) for rank, at, id, *rest in rows]


def holding(keys: Collection[str], ordered: bool) -> list[str]:
    """Return the limit keys whose next job is due, and waits only for the limit."""
    return [key for key, stage in _first(keys, ordered, "stage").items() if stage == "held"]
