"""Records who else has enqueued a workflow's child or a batch's member, by using the same key.

Someone else wants such a job too, so it survives when its parent or batch is cancelled. Each record
is an `InboxItem` row. Writing it to the job's own row would lock the job for as long as the
caller's transaction stays open.
"""

from collections.abc import Iterable, Mapping, Sequence
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet

from ...models import Batch, InboxItem, Job
from ...models.jobs import UNFINISHED
from .. import db

#: The columns of a job that must be loaded before it is passed to `note()`.
COLUMNS = ("finished_at", "awaited_at", "batch_id")


def _notes() -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(state="joined")


def note(found: Iterable[Job], asker: str) -> None:
    """Record that `asker` also enqueued these existing jobs.

    Only unfinished jobs that belong to a workflow or a batch are recorded. `asker` is the hex id of
    a workflow or a batch, or "" for a plain enqueue.
    """
    ids = [job.id for job in found if not job.finished_at and (job.awaited_at or job.batch_id)]
    for some in db.slices(ids):
        known = _notes().filter(job_id__in=some, name=asker).values_list("job_id", flat=True)
        db.rows(InboxItem).bulk_create(
            InboxItem(job_id=id, name=asker, state="joined") for id in set(some) - set(known)
        )


def note_waiting(ids: Sequence[UUID]) -> None:
    """Record which other workflows and open batches still wait for these replayed jobs.

    They then count as having enqueued the jobs too, so cancelling a job's parent spares the job.
    """
    parent = db.rows(Job).filter(pk=OuterRef("job_id"), state__in=UNFINISHED)
    batch = db.rows(Batch).filter(pk=OuterRef("job_id"), state="open")
    waits = Q(Exists(parent), state="awaited", owned=False) | Q(Exists(batch), state="member")
    links = db.rows(InboxItem).filter(waits, child_id__in=ids).values_list("child_id", "job_id")
    if asked := {(id, asker.hex) for id, asker in links if id}:
        known = _notes().filter(job_id__in=ids).values_list("job_id", "name")
        db.rows(InboxItem).bulk_create(
            InboxItem(job_id=id, name=asker, state="joined") for id, asker in asked - set(known)
        )


def by_others(owner: UUID) -> QuerySet[InboxItem]:
    return _notes().exclude(name=owner.hex)


def shared(owner_of: Mapping[UUID, UUID]) -> set[UUID]:
    """Return those of the jobs that a caller other than their owner has also enqueued."""
    askers = _notes().filter(job_id__in=owner_of).values_list("job_id", "name")
    return {id for id, asker in askers if asker != owner_of[id].hex}


def forget(id: UUID) -> None:
    """Delete the records of who else enqueued this job, a cancelled child that is being revived.

    Those callers have all been cancelled too, so they no longer want the job.
    """
    _notes().filter(job_id=id).delete()
