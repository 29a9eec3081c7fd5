"""Finds jobs by Celery task id, and stores the Celery states that do not fit in a job's row."""

from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from django.db.models import Q

from ... import encryption
from ...declare import jobspec
from ...models import Job, TaskState
from ...store import db
from ...store.encrypting import ENCRYPTED
from ...store.jobs import keys, lifecycle, operations


def jobs_of(task_id: str) -> Q:
    """Return a filter for the jobs that have this Celery task id.

    A task that a schedule or `enqueue()` started uses its job's primary key as its task id.
    """
    which = Q(key_digest=keys.digest(task_id), key_scope=None)
    with suppress(ValueError):
        which |= Q(pk=UUID(task_id))
    return which


def newest_job(task_id: str) -> Job | None:
    jobs = db.rows(Job).filter(jobs_of(task_id)).defer("payload_json", "history_json")
    # Pick the newest in Python. With ORDER BY, the database might scan the whole table by id.
    return max(jobs, key=lambda job: (job.enqueued_at, job.id), default=None)


def wake(task_id: str) -> None:
    """Make the task's job due now if it is sleeping, without adding to the job's history."""
    snoozing = jobs_of(task_id) & Q(state="pending", stage="later")
    if db.rows(Job).filter(snoozing).exists():
        operations.change_matching(snoozing, lifecycle.wake)


def read(task_id: str) -> TaskState | None:
    return db.rows(TaskState).filter(pk=keys.digest(task_id)).first()


def read_many(task_ids: Sequence[str]) -> list[TaskState]:
    digests = [keys.digest(each) for each in task_ids]
    found = db.rows(TaskState).in_bulk(digests)
    return [found[each] for each in digests if each in found]


def _kept(text: str, job_id: UUID | None) -> str:
    """Encrypt a state if tasks are encrypted, or if its job is from the time when they were."""
    if jobspec.is_encrypted_by_default():
        return encryption.encrypt(text)
    if job_id and encryption.fingerprints() and db.rows(Job).filter(ENCRYPTED, pk=job_id).exists():
        return encryption.encrypt(text)
    return text


@db.retried
def write(
    task_id: str, text: str, job_id: UUID | None, *, stands: bool, chord: str | None = None
) -> None:
    text = _kept(text, job_id)
    state = TaskState(
        keys.digest(task_id), db.now(), job_id, stands, chord and keys.digest(chord), text
    )
    names_target = db.connection().features.supports_update_conflicts_with_target
    with db.savepoint_if_needed():
        db.rows(TaskState).bulk_create(
            [state],
            update_conflicts=True,
            update_fields=["at", "job_id", "stands", "chord_digest", "text"],
            unique_fields=["digest"] if names_target else None,
        )


@db.retried
def leave(task_id: str, text: str, job_id: UUID) -> None:
    """Store `text` as the final Celery state of the job's task.

    Do nothing if a newer job has the same task id, or if this job already has a final state, such
    as one stored by the tasks that replaced it.
    """
    kept, newest = read(task_id), newest_job(task_id)
    if newest and newest.id != job_id:
        return
    text = _kept(text, job_id)
    digest, fields = keys.digest(task_id), {"job_id": job_id, "stands": True, "text": text}
    outdated = Q(job_id=job_id, stands=False)
    if kept and kept.job_id != job_id:
        outdated |= Q(job_id=kept.job_id)
    with db.savepoint_if_needed():
        rows, now = db.rows(TaskState), db.now()
        rows.bulk_create([TaskState(digest=digest, at=now, **fields)], ignore_conflicts=True)
        rows.filter(outdated, pk=digest).update(at=now, **fields)


@db.retried
def delete(task_id: str) -> None:
    db.rows(TaskState).filter(pk=keys.digest(task_id)).delete()
