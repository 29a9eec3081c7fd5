"""Revoking as Celery means it: without `terminate`, a run that has begun goes on to its end."""

from celery import Celery, states
from celery.exceptions import TaskRevokedError
from django.db.models import Q

from ...execution.context import JobContext, execution_of
from ...store import task_states
from ...store.jobs import lifecycle, operations
from . import current, failures, messages, results

#: Whether this process has yet to run a task.
_is_new = True


@current.outside_event_loop
def revoke(app: Celery, task_id: str, *, terminate: bool) -> bool:
    """Returns whether it has a job."""
    jobs, newest = task_states.jobs_of(task_id), task_states.newest_job(task_id)
    not_begun = ~Q(state="running")
    if newest and terminate:
        task_states.delete(failures.revocation_key(newest.id))
    elif newest and failures.records_start(newest.name):
        not_begun |= Q(name=newest.name, crashes__lt=lifecycle.MAY_HAVE_RUN)
    cancelled = operations.cancel(jobs if terminate else jobs & not_begun)
    if (job := task_states.newest_job(task_id)) and not job.finished:
        task_states.write(failures.revocation_key(job.id), "{}", job.id, stands=True)
    elif not (job or cancelled or task_states.read(task_id)):
        # A later part of a canvas has its id, and can be revoked, long before it is sent.
        error = app.backend.prepare_exception(TaskRevokedError("revoked"), "json")
        results.write(task_id, {"status": states.REVOKED, "result": error})
    return bool(job or cancelled)


def was_revoked_unsent(task_id: str) -> bool:
    kept = task_states.read(task_id)
    return bool(kept and not kept.job_id and messages.loads(kept.text)["status"] == states.REVOKED)


def cancel_if_revoked(ctx: JobContext) -> bool:
    """Cancel a job that is about to run, if it was revoked while a replica had it."""
    global _is_new
    execution, was_new, _is_new = execution_of(ctx), _is_new, False
    # It saves the query for a job's very first claim, unless that had to wait for this process.
    if execution.claim.token == 1 and not (was_new and execution.rerun):
        return False
    if not task_states.read(failures.revocation_key(ctx.job_id)):
        return False
    operations.cancel(Q(pk=ctx.job_id))
    return True
