"""Finds out when housekeeping is due, and changes the jobs that have waited too long."""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import QuerySet

from ...models import AdmissionRequest, Batch, InboxItem, Job
from .. import db, faults
from ..bookmarks import indexes, looks
from ..engines.sql import JOB
from . import changes, damage, key_dates, lifecycle


class Agenda(NamedTuple):
    """When each kind of housekeeping is next due, if ever."""

    now: datetime
    promote: datetime | None
    expire: datetime | None
    recall: datetime | None
    admit: datetime | None
    #: The creation time of an arbitrary open batch, or None. It only shows whether any is open.
    #: Under an old snapshot it is always None, since finding out would be slow.
    open_batch: datetime | None
    deliver: datetime | None
    wake: datetime | None
    #: The date of some job that waits for an encryption key. It only shows whether there is any.
    awaited_key: datetime | None


def _earliest(column: str, source: str) -> str:
    return f"(SELECT {column} FROM {source} ORDER BY {column} LIMIT 1)"


_LATER = f"{JOB} WHERE state = 'pending' AND stage = 'later'"
_AWAITED_KEY = _earliest("next_attempt_at", f"{_LATER} AND next_attempt_at BETWEEN %s AND %s")


def _now_and_awaited_key(*between: str) -> tuple[Any, ...]:
    bounds = [*map(db.stored_instant, key_dates.RANGE)]
    return db.now_and(*between, _AWAITED_KEY, params=bounds)


def agenda() -> Agenda:
    """Return when each housekeeping task is next due.

    An idle replica keeps calling this, so it makes only one query.
    """
    if marks := looks.look(indexes.FOR_HOUSEKEEPING):
        return _agenda_from(marks)
    instants = (
        _earliest("next_attempt_at", _LATER),
        _earliest("expires_at", f"{JOB} WHERE state = 'pending' AND expires_at IS NOT NULL"),
        _earliest("next_attempt_at", f"{JOB} WHERE state = 'published'"),
        _earliest("at", AdmissionRequest._meta.db_table),
        f"(SELECT created_at FROM {Batch._meta.db_table} WHERE state = 'open' LIMIT 1)",
        _earliest("awaited_at", f"{JOB} WHERE awaited_at IS NOT NULL AND finished_at IS NOT NULL"),
        _earliest("notice_at", f"{InboxItem._meta.db_table} WHERE notice_at IS NOT NULL"),
    )
    try:
        return Agenda(*_now_and_awaited_key(*instants))
    except Exception as error:
        if not faults.is_bad_row(error):
            raise
        # One of the dates cannot be read, so report every task as due. Each checks for itself.
        return Agenda(*[db.now()] * len(Agenda._fields))


def _agenda_from(marks: looks.Bookmarks) -> Agenda:
    now, awaited_key = _now_and_awaited_key()
    return Agenda(
        now,
        promote=marks.earliest(indexes.LATER),
        expire=marks.earliest(indexes.EXPIRING),
        recall=marks.earliest(indexes.PUBLISHED),
        admit=marks.earliest(indexes.REQUESTS),
        open_batch=None,
        deliver=marks.earliest(indexes.AWAITED),
        wake=marks.earliest(indexes.NOTICES),
        awaited_key=awaited_key,
    )


def sweep(candidates: QuerySet[Job], step: str, change: Callable[[Job, datetime], object]) -> int:
    """Call `change` on a batch of the candidates, skipping locked ones, and save them.

    Returns the number of jobs changed.
    """

    @db.transactional
    def change_all(jobs: QuerySet[Job]) -> int:
        locked, now = list(db.lock_available(jobs)[: db.BATCH]), db.now()
        for job in locked:
            change(job, now)
        changes.save(locked, now)
        return len(locked)

    # Check for candidates before opening a transaction. On SQLite, a transaction blocks every other
    # writer even if it finds nothing to change.
    return damage.contain(candidates, step, change_all) if candidates.exists() else 0


def expire(now: datetime, names: Collection[str], end: Callable[[Job, datetime], object]) -> int:
    """End the expired jobs that have one of these `names`, and return the number ended.

    Other jobs are left alone: this replica lacks their code, so it cannot know their `on_failure`.
    """
    late = changes.jobs().filter(state="pending", expires_at__lte=now, name__in=names)
    spans = looks.each_due_span(indexes.EXPIRING, now)
    return sum(sweep(late.filter(span), "marked as expired", end) for span in spans)


def recall(now: datetime) -> int:
    """Requeue the jobs whose broker message no worker picked up in time."""
    overdue = changes.jobs().filter(state="published", next_attempt_at__lte=now)
    overdue = overdue.filter(looks.past_the_dead(indexes.PUBLISHED))
    return sweep(overdue, "taken back from the broker", lifecycle.recall)
