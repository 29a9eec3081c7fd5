from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from .. import conf
from ..common.logs import logger
from ..models import (
    Batch,
    InboxItem,
    Job,
    Lease,
    LimitKey,
    Memo,
    NameSample,
    Run,
    Sample,
    TaskState,
)
from ..models.jobs import FINISHED, UNFINISHED
from . import db, faults, samples
from .jobs import cascade

SUCCESSES_KEPT = 1000
SAMPLES_KEPT = timedelta(days=2)


def prune(since: datetime | None = None) -> Iterator[int]:
    """Delete old rows in batches, and yield the number of rows deleted in each batch.

    It also deletes a schedule's successful runs beyond the newest `SUCCESSES_KEPT`. With `since`,
    it does that only for schedules that have run since then.
    """
    for expired in _expired(db.now(), since):
        while expired.exists() and (deleted := _delete_batch(expired)):
            yield deleted


def _delete_batch(expired: QuerySet[Any]) -> int:
    """Delete a batch of rows, and return the number deleted.

    A row that cannot be deleted, for example because a foreign key refers to it, is skipped.
    """
    ids, deleted = list(expired.values_list("pk", flat=True)[: db.BATCH]), 0

    def delete(some: Sequence[Any]) -> None:
        nonlocal deleted
        deleted += _delete(expired.filter(pk__in=some))

    if kept := faults.isolate(ids, delete):
        id, error = kept[0]
        if not faults.is_bad_row(error):
            raise error
        kind, why = expired.model.__name__, faults.summary(error)
        logger.warning("%s %s cannot be pruned, one of %d: %s", kind, id, len(kept), why)
    return deleted


@db.transactional
def _delete(expired: QuerySet[Any]) -> int:
    # The rows are locked and tested again, so that a job which is being revived is left alone.
    ids = list(db.lock_available(expired).values_list("pk", flat=True))
    if expired.model in (Job, Batch):
        cascade.forget(ids)
    db.rows(expired.model).filter(pk__in=ids).only("pk").delete()
    return len(ids)


def _expired(now: datetime, since: datetime | None) -> Iterator[QuerySet[Any]]:
    retention = conf.settings().retention
    # Keep a batch whose callback is unfinished or dead, since a replay needs the batch's members.
    callback = db.rows(Job).filter(pk=OuterRef("callback_id"), state__in=[*UNFINISHED, "dead"])
    needed = db.rows(Batch).filter(Q(state="open") | Exists(callback)).values("pk")
    # A parent that is not done may run again, so its children are kept.
    parent = db.rows(Job).filter(pk=OuterRef("job_id")).exclude(state="done")
    batch = needed.filter(pk=OuterRef("job_id"))
    links = db.rows(InboxItem).filter(Exists(parent) | Exists(batch), child_id=OuterRef("pk"))
    for state in FINISHED:
        kept = retention.dead if state == "dead" else retention.finished
        jobs = db.rows(Job).filter(state=state, finished_at__isnull=False)
        # Query each value of `dedupe_seconds` separately, so that each query reads one range of the
        # index. A job is kept for at least that long, since its dedupe key is still in force.
        for seconds in db.distinct(jobs, "dedupe_seconds"):
            cutoff = now - max(kept, timedelta(seconds=seconds))
            old = jobs.filter(dedupe_seconds=seconds, finished_at__lte=cutoff)
            yield old.exclude(batch_id__in=needed).exclude(Exists(links))

    members = db.rows(Job).filter(batch_id=OuterRef("pk"))
    closed = Q(state__in=["done", "failed"], finished_at__lte=now - retention.finished)
    yield db.rows(Batch).filter(closed, ~Exists(members), ~Exists(callback))
    limited = db.rows(Job).filter(limit_key=OuterRef("pk"), state__in=UNFINISHED)
    yield db.rows(LimitKey).filter(~Exists(limited), idle_at__lte=now)
    yield db.rows(Sample).filter(minute__lte=now - SAMPLES_KEPT)
    for period, seconds in samples.SLOTS.items():
        yield db.rows(NameSample).filter(seconds=seconds, start__lte=now - 2 * period)
    own = db.rows(Job).filter(pk=OuterRef("job_id"))
    chord = db.rows(Job).filter(key_digest=OuterRef("chord_digest"), finished_at=None)
    yield db.rows(TaskState).filter(~Exists(own), ~Exists(chord), at__lte=now - retention.finished)
    yield db.rows(Memo).filter(at__lte=now - timedelta(days=1))
    yield db.rows(Lease).filter(expires_at__lte=now - max(retention.runs, timedelta(days=1)))
    yield db.rows(Run).filter(finished_at__lte=now - retention.runs)
    yield from _surplus_successes(since)


def _surplus_successes(since: datetime | None) -> Iterator[QuerySet[Run]]:
    successes = db.rows(Run).filter(outcome__in=["done", "enqueued"], finished_at__isnull=False)
    recent = successes
    if since:
        recent = successes.filter(name__in=successes.filter(finished_at__gte=since).values("name"))
    crowded = recent.values("name").annotate(kept=Count("pk")).filter(kept__gt=SUCCESSES_KEPT)
    for name in crowded.values_list("name", flat=True):
        own = successes.filter(name=name)
        newest = own.order_by("-scheduled_for").values_list("scheduled_for", flat=True)
        for oldest_kept in newest[SUCCESSES_KEPT - 1 : SUCCESSES_KEPT]:
            yield own.filter(scheduled_for__lt=oldest_kept)
