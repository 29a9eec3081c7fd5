"""Revoking as Celery means it: without `terminate`, a run that has begun goes on to its end."""

from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError
from django.db.models import Q

from ...store import task_states
from ...store.jobs import operations
from . import current, messages, results
from .current import Run


@current.outside_event_loop
def revoke(backend: Any, task_id: str, *, terminate: bool) -> bool:
    """Returns whether it has a job."""
    jobs = task_states.jobs_of(task_id)
    cancelled = operations.cancel(jobs if terminate else jobs & ~Q(state="running"))
    if (job := task_states.newest_job(task_id)) and not job.finished:
        task_states.write(f"revoked:{job.id}", "{}", job.id, stands=True)
    elif not (job or cancelled or task_states.read(task_id)):
        # A later part of a canvas has its id, and can be revoked, long before it is sent.
        error = backend.prepare_exception(TaskRevokedError("revoked"), "json")
        results.write(task_id, {"status": states.REVOKED, "result": error})
    return bool(job or cancelled)


def was_revoked_unsent(task_id: str) -> bool:
    kept = task_states.read(task_id)
    return bool(kept and not kept.job_id and messages.loads(kept.text)["status"] == states.REVOKED)


def cancel_if_revoked(run: Run) -> bool:
    """For a job that is to run again, and may have been revoked during an earlier run."""
    if not task_states.read(key := f"revoked:{run.ctx.job_id}"):
        return False
    operations.cancel(Q(pk=run.ctx.job_id))
    task_states.delete(key)  # A replay starts afresh.
    return True
