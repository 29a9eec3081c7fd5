"""Batches keep no counter, so that their members finish as cheaply as any job."""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, islice
from typing import Any
from uuid import UUID

from django.db.models import Case, Count, OuterRef, QuerySet, Subquery, When
from django.db.models.functions import Coalesce

from .. import payloads
from ..common import ids
from ..common.logs import logger
from ..declare.prepared import Prepared
from ..models import Batch, InboxItem, Job
from ..models.jobs import FINISHED, UNFINISHED
from . import db, faults, wakeups
from .jobs import inserts, results

PAGE = 500
_CLOSED_AT_A_TIME = 50
#: A job's `finished_at` is taken before its commit, and usually by less than this.
_COMMIT_LAG = timedelta(seconds=0.5)
#: Of a callback. These names are a stored format.
_KEPT = (
    *("name", "payload_json", "queue", "priority", "due_at", "delay"),
    *("correlation_id", "limit_key", "options"),
)
_LIST_OWN = f"""INSERT INTO {InboxItem._meta.db_table} (job_id, name, state, child_id, place)
    SELECT batch_id, '', 'member', id, id FROM {Job._meta.db_table} WHERE batch_id = %s"""


def start(jobs: Iterable[Prepared], then: Prepared | None, on_failure: Prepared | None) -> Batch:
    batch = Batch(
        id=UUID(ids.new()), then_json=_serialized(then), on_failure_json=_serialized(on_failure)
    )
    jobs = iter(jobs)
    first = list(islice(jobs, 1))
    batch.name = first[0].name if first else None
    # One transaction, so no replica sees the batch while members are still to come.
    with db.write():
        made = inserts.insert_many(chain(first, jobs), batch.id.hex, partial(_list_found, batch))
        if batch.joined:
            batch.joined = listed().filter(job_id=batch.id).count()
            db.execute(_LIST_OWN, [batch.id.hex])
        batch.total = made + (batch.joined or 0)
        batch.created_at = db.now()
        batch.save(using=db.alias(), force_insert=True)
        wakeups.announce()
    return batch


def listed() -> QuerySet[InboxItem]:
    """Return the members of those batches that found some under their keys."""
    return db.rows(InboxItem).filter(state="member")


def _list_found(batch: Batch, found: list[inserts.Placed]) -> None:
    """A job has room for one batch's id, so those that exist already are listed in the inbox."""
    members = [
        InboxItem(
            job_id=batch.id,
            state="member",
            child_id=each.id,
            key_digest=each.id,
            place=each.offered,
        )
        for each in found
        if each.batch_id != batch.id
    ]
    db.rows(InboxItem).bulk_create(members, ignore_conflicts=True)  # One may be named twice.
    batch.joined = batch.joined or len(members) or None


def _serialized(callback: Prepared | None) -> str | None:
    if callback is None:
        return None
    kept = {field: getattr(callback, field) for field in _KEPT}
    # As text, like the payload, so that closing the batch need not understand users' values.
    metadata = payloads.encode(callback.metadata, "metadata", math.inf)
    return payloads.encode(
        {**kept, "id": callback.hex_id, "metadata_json": metadata}, "callback", math.inf
    )


class Closer:
    """Finds the batches whose members have all finished, at a cost that many open ones don't raise.

    It looks at the newest, and at those of jobs that have just finished. A round through all, a
    page at a time, finds what that misses, such as a cancel that took long to commit.
    """

    def __init__(self) -> None:
        self._finished: list[UUID] = []
        self._looked_at: datetime | None = None
        self._round_is_at: UUID | None = None

    def close_finished(self, now: datetime) -> int:
        if not self._finished:
            self._finished = self._find(now)
        some = self._finished[:_CLOSED_AT_A_TIME]
        del self._finished[:_CLOSED_AT_A_TIME]
        return sum(map(_close_or_fail, some))

    def _find(self, now: datetime) -> list[UUID]:
        unfinished = db.rows(Job).filter(batch_id=OuterRef("pk"), state__in=UNFINISHED)
        # The ends sort first. Without this bound, PostgreSQL would read its way through them.
        unfinished = unfinished.filter(state__gte=min(UNFINISHED))
        # Not Exists, which the planner may turn into a join over every unfinished job.
        own = Subquery(unfinished.order_by("state").values("state")[:1])
        found_job = db.rows(Job).filter(pk=OuterRef("child_id")).values("state")
        others = listed().filter(job_id=OuterRef("pk")).annotate(stands=Subquery(found_job))
        other = Subquery(others.filter(stands__in=UNFINISHED).values("stands")[:1])
        waits_for = Coalesce(own, Case(When(joined__gt=0, then=other)))
        still_open = db.rows(Batch).filter(state="open").annotate(waits_for=waits_for)
        newest_first = still_open.order_by("-pk").values_list("pk", "waits_for")
        found = list(newest_first[:PAGE])
        if len(found) == PAGE:
            page = list(newest_first.filter(pk__lt=self._round_is_at or found[-1][0])[:PAGE])
            self._round_is_at = page[-1][0] if len(page) == PAGE else None
            touched = _of_jobs_finished_since(min(now, self._looked_at or now) - _COMMIT_LAG)
            for some in db.slices(touched):
                found += newest_first.filter(pk__in=some)
            found += page
        self._looked_at = now
        return [id for id, waits_for in dict(found).items() if waits_for is None]


def _of_jobs_finished_since(instant: datetime) -> list[UUID]:
    ids: set[Any] = set()
    for state in FINISHED:
        jobs = db.rows(Job).filter(state=state, finished_at__isnull=False)
        for seconds in db.distinct(jobs, "dedupe_seconds"):  # Each is one range of the index.
            recent = jobs.filter(dedupe_seconds=seconds, finished_at__gte=instant)
            ids.update(recent.values_list("batch_id", flat=True).distinct())
    return list(ids - {None})


def _close_or_fail(id: UUID) -> bool:
    """One damaged row must not keep the other batches open."""
    try:
        return _close(id)
    except Exception as error:
        if not faults.is_bad_row(error):
            raise
        why = faults.summary(error)
        logger.error("Batch %s has failed: its callback cannot be read or stored (%s)", id, why)
        still_open = db.rows(Batch).filter(pk=id, state="open")
        return bool(still_open.update(state="failed", finished_at=db.now()))


@db.transactional
def _close(id: UUID) -> bool:
    # Of two replicas that saw the last members end, one gets the lock and finds the batch open.
    batch = db.lock_available(db.rows(Batch).filter(pk=id, state="open")).first()
    if batch is None:
        return False
    not_done = batch.jobs.order_by().filter(state__in=[*UNFINISHED, "dead", "cancelled"])
    states = dict(not_done.values_list("state").annotate(Count("state")))
    if states.keys() & UNFINISHED:
        return False  # A member was replayed in the meantime.
    # Read second, so that it has any member that was marked done just before the count.
    pending = list(results.pending().values_list("pk", flat=True))
    if any(batch.jobs.filter(pk__in=some).exists() for some in db.slices(pending)):
        return False
    batch.state, batch.finished_at = "failed" if states else "done", db.now()
    batch.dead, batch.cancelled = states.get("dead", 0), states.get("cancelled", 0)
    if stored := batch.on_failure_json if states else batch.then_json:
        _call_back(batch, stored)
    batch.save(using=db.alias())
    return True


def _call_back(batch: Batch, stored: str) -> None:
    kept = payloads.decode(stored)
    callback, metadata = Prepared(**{each: kept[each] for each in _KEPT}), kept["metadata_json"]
    callback.hex_id, callback.options["batch"] = kept.get("id"), batch.id
    if batch.joined:  # So that `ctx.batch.jobs` needs no query to be made.
        callback.options["batch_joined"] = batch.joined
    batch.callback_id = inserts.insert(callback).id
    db.rows(Job).filter(pk=batch.callback_id).update(metadata_json=metadata)
