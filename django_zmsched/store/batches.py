"""Batches keep no counter, so that their members finish as cheaply as any job."""

import logging
import math
from collections.abc import Iterable
from uuid import UUID

from django.db.models import Exists, OuterRef

from .. import ids, payloads
from ..models import Batch, Job
from ..models.jobs import UNFINISHED
from ..prepared import Prepared
from . import db, inserts, wakeups

logger = logging.getLogger("django_zmsched")

#: Of a callback. These names are a stored format.
_KEPT = (
    *("name", "payload_json", "queue", "priority", "due_at", "delay"),
    *("correlation_id", "limit_key", "options"),
)


def start(jobs: Iterable[Prepared], then: Prepared | None, on_failure: Prepared | None) -> Batch:
    batch = Batch(id=UUID(ids.new()), then_json=_frozen(then), on_failure_json=_frozen(on_failure))
    # One transaction, so no replica sees the batch while members are still to come.
    with db.write():
        batch.total = inserts.insert_many(jobs, batch.id.hex)
        batch.created_at = db.now()
        batch.save(using=db.alias(), force_insert=True)
        wakeups.announce()
    return batch


def _frozen(callback: Prepared | None) -> str | None:
    if callback is None:
        return None
    kept = {field: getattr(callback, field) for field in _KEPT}
    # As text, like the payload, so that closing the batch need not understand users' values.
    metadata = payloads.encode(callback.metadata, "metadata", math.inf)
    return payloads.encode({**kept, "metadata_json": metadata}, "callback", math.inf)


def close_finished() -> int:
    unfinished = db.rows(Job).filter(batch_id=OuterRef("pk"), state__in=UNFINISHED)
    finished = db.rows(Batch).filter(~Exists(unfinished), state="open")
    return sum(map(_close, finished.values_list("pk", flat=True)[:100]))


@db.transactional
def _close(id: UUID) -> bool:
    # Of two replicas that saw the last members end, one gets the lock and finds the batch open.
    batch = db.unlocked(db.rows(Batch).filter(pk=id, state="open")).first()
    if batch is None:
        return False
    not_done = batch.jobs.order_by().filter(state__in=[*UNFINISHED, "dead", "cancelled"])
    states = set(not_done.values_list("state", flat=True).distinct())
    if states.intersection(UNFINISHED):
        return False  # A member was replayed in the meantime.
    batch.state, batch.finished_at = "failed" if states else "done", db.now()
    if frozen := batch.on_failure_json if states else batch.then_json:
        _call_back(batch, frozen)
    batch.save(using=db.alias())
    return True


def _call_back(batch: Batch, frozen: str) -> None:
    try:
        kept = payloads.decode(frozen)
        callback, metadata = Prepared(**{each: kept[each] for each in _KEPT}), kept["metadata_json"]
        callback.options["batch"] = batch.id
    except (ValueError, TypeError, KeyError) as error:
        # One damaged row must not stop the loop that claims every job.
        logger.error("Batch %s has failed: its callback cannot be read (%r)", batch, error)
        batch.state = "failed"
        return
    batch.callback_id = inserts.insert(callback).id
    db.rows(Job).filter(pk=batch.callback_id).update(metadata_json=metadata)
