"""Deletes the rows that have outlived their retention."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Subquery

from .. import conf
from ..common.logs import logger
from ..declare.results import PENDING
from ..models import (
    AdmissionRequest,
    Arrival,
    Batch,
    InboxItem,
    Job,
    Lease,
    LimitKey,
    LimitUser,
    Memo,
    NameSample,
    Run,
    Sample,
    Schedule,
    TaskState,
)
from ..models.jobs import FINISHED, UNFINISHED
from . import db, faults, lines, samples
from .jobs import cascade

SUCCESSES_KEPT = 1000
SAMPLES_KEPT = timedelta(days=2)
#: How many expired rows of a table other than the jobs' are listed by one query.
_LISTED = 100_000
#: A pass starts this much before the end of the last one, for the jobs that have committed late.
_OVERLAP = timedelta(seconds=5)

#: Deletes one kind of row in batches, and yields the number deleted in each, which may be 0.
Part = Callable[[], Iterator[int]]


@dataclass
class Reach:
    """How far earlier passes have got, so that the next can start there and not at the oldest."""

    #: For each range of an index, the time up to which its jobs have been looked at.
    until: dict[object, datetime] = field(default_factory=dict)
    #: For each finished state, the values of `dedupe_seconds` that its jobs had.
    periods: dict[str, list[int]] = field(default_factory=dict)
    #: How many of the jobs that were looked at had to stay.
    spared: int = 0


def prune() -> Iterator[int]:
    """Delete all old rows in batches, and yield the number of rows deleted in each batch."""
    now, reach = db.now(), Reach()
    yield from filter(None, jobs_with_keep(now, reach))
    for part in parts(now, None, reach):
        yield from filter(None, part())


def parts(now: datetime, since: datetime | None, reach: Reach) -> list[Part]:
    """Return the parts of a pass, apart from `jobs_with_keep`.

    One deletes a schedule's successful runs beyond the newest `SUCCESSES_KEPT`. With `since`, it
    does that only for schedules that have run since then.
    """
    return [
        *(partial(_finished_jobs, state, now, reach) for state in FINISHED),
        *(partial(_all, expired) for expired in _other_rows(now)),
        partial(_surplus_successes, since),
    ]


def jobs_with_keep(now: datetime, reach: Reach) -> Iterator[int]:
    return _jobs("keep", db.rows(Job).all(), "kept_until", now, reach, Q())


def _finished_jobs(state: str, now: datetime, reach: Reach) -> Iterator[int]:
    retention = conf.settings().retention
    kept = retention.dead if state == "dead" else retention.finished
    jobs = db.rows(Job).filter(state=state, finished_at__isnull=False)
    if state not in reach.periods:
        reach.periods[state] = list(db.distinct(jobs, "dedupe_seconds"))
    # Query each value of `dedupe_seconds` separately, so that each query reads one range of the
    # index. A job is kept for at least that long, since its dedupe key is still in force.
    for seconds in {0, *reach.periods[state]}:
        cutoff = now - max(kept, timedelta(seconds=seconds))
        alike = jobs.filter(dedupe_seconds=seconds)
        yield from _jobs((state, seconds), alike, "finished_at", cutoff, reach, Q(kept_until=None))


def _jobs(
    key: object, jobs: QuerySet[Job], column: str, cutoff: datetime, reach: Reach, only: Q
) -> Iterator[int]:
    """Delete the jobs whose `column` is up to `cutoff`, reading each once, a page at a time."""
    start = reach.until[key] - _OVERLAP if key in reach.until else None
    while True:
        rest = jobs.filter(Q(**{f"{column}__gt": start}) if start else Q()).order_by(column)
        # A page ends with all the jobs of one instant, since the index does not sort those.
        times = rest.filter(**{f"{column}__lte": cutoff}).values_list(column, flat=True)
        if not (first := list(times[: db.BATCH])):
            break
        page = rest.filter(**{f"{column}__lte": (start := first[-1])})
        for some in db.slices(list(page.values_list("pk", flat=True))):
            deleted = _delete_each(Job, some, partial(_delete_jobs, only))
            reach.spared += len(some) - deleted
            yield deleted
        reach.until[key] = start
    reach.until[key] = cutoff


@db.transactional
def _delete_jobs(only: Q, ids: Sequence[UUID]) -> int:
    db.vendor().prefer_indexes(db.connection())
    # The result of a job that is marked done is still to be stored.
    jobs = db.rows(Job).filter(only).exclude(result_json=PENDING)
    seen = dict(jobs.filter(pk__in=ids).values_list("pk", "finished_at"))
    if not (unneeded := _unneeded([id for id, finished_at in seen.items() if finished_at])):
        return 0
    # Test them again under the lock, as one may be being revived, or have got a new parent.
    locked = db.lock_available(jobs.filter(pk__in=unneeded)).values_list("pk", "finished_at")
    gone = _unneeded([id for id, finished_at in locked if finished_at == seen[id]])
    cascade.forget(gone)
    db.rows(Job).filter(pk__in=gone).only("pk").delete()
    return len(gone)


def _unneeded(ids: Sequence[UUID]) -> list[UUID]:
    """Return those of the jobs that no parent, batch or schedule still needs."""
    # These are separate queries, since the planner has joined them by comparing all pairs of rows.
    users = [
        *db.rows(InboxItem).filter(child_id__in=ids).values_list("child_id", "job_id"),
        *db.rows(Job).filter(pk__in=ids).values_list("pk", "batch_id"),
    ]
    live = {id for some in db.slices([*{by for _, by in users if by}]) for id in _live(some)}
    needed = {id for id, by in users if by in live}
    # An interval counts from the end of its schedule's last job.
    intervals = db.rows(Schedule).filter(every__isnull=False, last_job_id__in=ids)
    needed.update(intervals.values_list("last_job_id", flat=True))
    return [id for id in ids if id not in needed]


def _live(ids: Collection[UUID]) -> Iterator[UUID]:
    """Yield those of these parents and batches whose jobs have to stay."""
    # A parent that is not done may run again, and so may a batch's callback that is dead.
    yield from db.rows(Job).filter(pk__in=ids).exclude(state="done").values_list("pk", flat=True)
    callback = Subquery(db.rows(Job).filter(pk=OuterRef("callback_id")).values("state"))
    for id, *states in db.rows(Batch).filter(pk__in=ids).values_list("pk", "state", callback):
        if {"open", *UNFINISHED, "dead"}.intersection(states):
            yield id


def _all(expired: QuerySet[Any]) -> Iterator[int]:
    while ids := list(expired.values_list("pk", flat=True)[:_LISTED]):
        total = 0
        for some in db.slices(ids):
            total += (deleted := _delete_each(expired.model, some, partial(_delete, expired)))
            yield deleted
        if not total or len(ids) < _LISTED:
            return


@db.transactional
def _delete(expired: QuerySet[Any], ids: Sequence[Any]) -> int:
    # The rows are locked and tested again, so that one which is back in use is left alone.
    ids = list(db.lock_available(expired.filter(pk__in=ids)).values_list("pk", flat=True))
    if expired.model is Batch:
        cascade.forget(ids)
    elif expired.model is LimitKey:
        db.rows(LimitUser).filter(limit_key__in=ids).delete()
    db.rows(expired.model).filter(pk__in=ids).only("pk").delete()
    return len(ids)


def _delete_each(model: type, ids: Sequence[Any], delete: Callable[[Sequence[Any]], int]) -> int:
    """Call `delete` on the rows, and return the number deleted.

    A row that cannot be deleted, for example because a foreign key refers to it, is skipped.
    """
    counts: list[int] = []
    if kept := faults.isolate(ids, lambda some: counts.append(delete(some))):
        id, error = kept[0]
        if not faults.is_bad_row(error):
            raise error
        kind, why = model.__name__, faults.summary(error)
        logger.warning("%s %s cannot be pruned, one of %d: %s", kind, id, len(kept), why)
    return sum(counts)


def _other_rows(now: datetime) -> Iterator[QuerySet[Any]]:
    retention = conf.settings().retention
    callback = db.rows(Job).filter(pk=OuterRef("callback_id"), state__in=[*UNFINISHED, "dead"])
    members = db.rows(Job).filter(batch_id=OuterRef("pk"))
    closed = Q(state__in=["done", "failed"], finished_at__lte=now - retention.finished)
    yield db.rows(Batch).filter(closed, ~Exists(members), ~Exists(callback))
    limited = db.rows(Job).filter(limit_key=OuterRef("pk"), state__in=UNFINISHED)
    blocked = lines.blocked(OuterRef("pk"))
    of_line = db.rows(Job).filter(limit_key=OuterRef("line"), state__in=UNFINISHED)
    users = db.rows(LimitUser).filter(Exists(of_line), limit_key=OuterRef("pk"))
    # Until a line has been checked, only its row knows the keys under which its last job left room.
    asked = db.rows(AdmissionRequest).filter(limit_key=OuterRef("pk"))
    unused = (~Exists(each) for each in (limited, blocked, users, asked))
    yield db.rows(LimitKey).filter(*unused, idle_at__lte=now)
    yield db.rows(Sample).filter(minute__lte=now - SAMPLES_KEPT)
    for period, seconds in samples.SLOTS.items():
        yield db.rows(NameSample).filter(seconds=seconds, start__lte=now - 2 * period)
    own = db.rows(Job).filter(pk=OuterRef("job_id"))
    chord = db.rows(Job).filter(key_digest=OuterRef("chord_digest"), finished_at=None)
    yield db.rows(TaskState).filter(~Exists(own), ~Exists(chord), at__lte=now - retention.finished)
    yield db.rows(Memo).filter(at__lte=now - timedelta(days=1))
    yield db.rows(Arrival).filter(at__lte=now - timedelta(days=1))
    yield db.rows(Lease).filter(expires_at__lte=now - max(retention.runs, timedelta(days=1)))
    # A schedule that is added again finds its unfinished job by way of the run that enqueued it.
    unfinished = own.filter(finished_at=None)
    yield db.rows(Run).filter(~Exists(unfinished), finished_at__lte=now - retention.runs)


def _surplus_successes(since: datetime | None) -> Iterator[int]:
    successes = db.rows(Run).filter(outcome__in=["done", "enqueued"], finished_at__isnull=False)
    recent = successes
    if since:
        recent = successes.filter(name__in=successes.filter(finished_at__gte=since).values("name"))
    crowded = recent.values("name").annotate(kept=Count("pk")).filter(kept__gt=SUCCESSES_KEPT)
    for name in crowded.values_list("name", flat=True):
        own = successes.filter(name=name)
        newest = own.order_by("-scheduled_for").values_list("scheduled_for", flat=True)
        for oldest_kept in newest[SUCCESSES_KEPT - 1 : SUCCESSES_KEPT]:
            yield from _all(own.filter(scheduled_for__lt=oldest_kept))
