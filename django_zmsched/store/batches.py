"""Batches keep no counter, so that their members finish as cheaply as any job."""

import math
from collections.abc import Iterable
from uuid import UUID

from django.db.models import Exists, OuterRef

from .. import payloads
from ..common import ids
from ..common.logs import logger
from ..declare.prepared import Prepared
from ..models import Batch, Job
from ..models.jobs import UNFINISHED
from . import db, faults, wakeups
from .jobs import inserts

#: Of a callback. These names are a stored format.
_KEPT = (
    *("name", "payload_json", "queue", "priority", "due_at", "delay"),
    *("correlation_id", "limit_key", "options"),
)


def start(jobs: Iterable[Prepared], then: Prepared | None, on_failure: Prepared | None) -> Batch:
    batch = Batch(
        id=UUID(ids.new()), then_json=_serialized(then), on_failure_json=_serialized(on_failure)
    )
    # One transaction, so no replica sees the batch while members are still to come.
    with db.write():
        batch.total = inserts.insert_many(jobs, batch.id.hex)
        batch.created_at = db.now()
        batch.save(using=db.alias(), force_insert=True)
        wakeups.announce()
    return batch


def _serialized(callback: Prepared | None) -> str | None:
    if callback is None:
        return None
    kept = {field: getattr(callback, field) for field in _KEPT}
    # As text, like the payload, so that closing the batch need not understand users' values.
    metadata = payloads.encode(callback.metadata, "metadata", math.inf)
    return payloads.encode({**kept, "metadata_json": metadata}, "callback", math.inf)


def close_finished() -> int:
    unfinished = db.rows(Job).filter(batch_id=OuterRef("pk"), state__in=UNFINISHED)
    finished = db.rows(Batch).filter(~Exists(unfinished), state="open")
    return sum(map(_close_or_fail, finished.values_list("pk", flat=True)[:100]))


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
    states = set(not_done.values_list("state", flat=True).distinct())
    if states.intersection(UNFINISHED):
        return False  # A member was replayed in the meantime.
    batch.state, batch.finished_at = "failed" if states else "done", db.now()
    if stored := batch.on_failure_json if states else batch.then_json:
        _call_back(batch, stored)
    batch.save(using=db.alias())
    return True


def _call_back(batch: Batch, stored: str) -> None:
    kept = payloads.decode(stored)
    callback, metadata = Prepared(**{each: kept[each] for each in _KEPT}), kept["metadata_json"]
    callback.options["batch"] = batch.id
    batch.callback_id = inserts.insert(callback).id
    db.rows(Job).filter(pk=batch.callback_id).update(metadata_json=metadata)
