"""Remembers who else has asked for a child or a batch's member, so that no cancel takes it away.

Each such note is a row of its own, so a caller's open transaction locks nothing that a loop needs.
"""

from collections.abc import Iterable, Sequence
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet

from ...models import Batch, InboxItem, Job
from ...models.jobs import UNFINISHED
from .. import db

#: The columns that `note` reads.
COLUMNS = ("finished_at", "awaited_at", "batch_id")


def _notes() -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(state="joined")


def note(found: Iterable[Job], asker: str) -> None:
    """Record that `asker` wants these jobs too. It is a workflow's or a batch's hex id, or "".

    Only unfinished children and members of batches get such a note.
    """
    ids = [job.id for job in found if not job.finished_at and (job.awaited_at or job.batch_id)]
    for some in db.slices(ids):
        known = _notes().filter(job_id__in=some, name=asker).values_list("job_id", flat=True)
        db.rows(InboxItem).bulk_create(
            InboxItem(job_id=id, name=asker, state="joined") for id in set(some) - set(known)
        )


def note_waiting(ids: Sequence[UUID]) -> None:
    """Record that these revived jobs are shared by whoever found them finished and still waits."""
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


def shared(ids: Sequence[UUID], owner: UUID) -> set[UUID]:
    """Return those of the jobs that somebody other than their owner has asked for."""
    return set(by_others(owner).filter(job_id__in=ids).values_list("job_id", flat=True))


def forget(id: UUID) -> None:
    """Forget who asked for an orphan that is being taken over. They have all been cancelled."""
    _notes().filter(job_id=id).delete()
