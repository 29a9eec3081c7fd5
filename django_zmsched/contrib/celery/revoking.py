"""Revokes tasks as Celery does: without `terminate`, a run that has begun goes on to its end."""

import math
import time

from celery import Celery, states
from celery.exceptions import TaskRevokedError
from django.db.models import Q

from ...execution.context import JobContext, execution_of
from ...runtime.worker.backlog import OVERDUE
from ...store.jobs import lifecycle, operations
from . import current, failures, messages, results, task_states

#: If task starts are more than this many seconds apart, jobs claimed in advance may have waited.
_PAUSE = 0.05


class _Pace:
    """Tracks whether tasks start so fast that checking each for a late `revoke()` is needless."""

    def __init__(self) -> None:
        self._last_start = self._last_pause = -math.inf

    def note_start(self) -> bool:
        """Note that a task starts, and return whether it may have waited since it was claimed."""
        now = time.monotonic()
        if now - self._last_start > _PAUSE:
            self._last_pause = now
        self._last_start = now
        return now - self._last_pause < OVERDUE  # Claimed jobs wait at most OVERDUE seconds.


_pace = _Pace()


@current.outside_event_loop
def revoke(app: Celery, task_id: str, *, terminate: bool) -> bool:
    """Revoke a task, and return whether it has a job."""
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
        # It may be a later task of a chain, not yet sent. Record the revocation for when it is.
        error = app.backend.prepare_exception(TaskRevokedError("revoked"), "json")
        results.write(task_id, {"status": states.REVOKED, "result": error})
    return bool(job or cancelled)


def was_revoked_unsent(task_id: str) -> bool:
    kept = task_states.read(task_id)
    return bool(kept and not kept.job_id and messages.loads(kept.text)["status"] == states.REVOKED)


def cancel_if_revoked(ctx: JobContext) -> bool:
    """Cancel a job that is about to run, if it was revoked while a replica had it."""
    execution, may_have_waited = execution_of(ctx), _pace.note_start()
    # Skip the query on a job's first claim, unless it has waited and may be rerun (`acks_late`).
    # Jobs that may not be rerun store when they start, so `revoke` could cancel them directly.
    if execution.claim.token == 1 and not (may_have_waited and execution.rerun):
        return False
    if not task_states.read(failures.revocation_key(ctx.job_id)):
        return False
    operations.cancel(Q(pk=ctx.job_id))
    return True
