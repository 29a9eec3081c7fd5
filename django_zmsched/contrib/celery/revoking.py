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

#: A gap of more than this many seconds between two task starts counts as a pause. Jobs that were
#: already claimed had to wait during it, and may have been revoked meanwhile.
_PAUSE = 0.05


class _Pace:
    """Tracks pauses between task starts.

    While there are none, jobs start almost as soon as they are claimed. We then skip the query that
    checks whether a job was revoked in between.
    """

    def __init__(self) -> None:
        self._last_start = self._last_pause = -math.inf

    def note_start(self) -> bool:
        """Note that a task starts, and return whether it may have waited since it was claimed."""
        now = time.monotonic()
        if now - self._last_start > _PAUSE:
            self._last_pause = now
        self._last_start = now
        # A claimed job waits at most OVERDUE seconds, so an older pause cannot have delayed it.
        return now - self._last_pause < OVERDUE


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
        # The id is unknown, but may belong to a later task of a chain, which has not been sent yet.
        # Record the revocation, so that the task is cancelled when it is sent.
        error = app.backend.prepare_exception(TaskRevokedError("revoked"), "json")
        results.write(task_id, {"status": states.REVOKED, "result": error})
    return bool(job or cancelled)


def was_revoked_unsent(task_id: str) -> bool:
    kept = task_states.read(task_id)
    return bool(
        kept and not kept.job_id and messages.loads(kept.plain_text)["status"] == states.REVOKED
    )


def cancel_if_revoked(ctx: JobContext) -> bool:
    """Cancel a job that was revoked after it was claimed, and return whether it was cancelled."""
    execution, may_have_waited = execution_of(ctx), _pace.note_start()
    # On a job's first claim, the query below is needed only if the job may have waited since the
    # claim and has `rerun` (Celery's `acks_late`). A job without `rerun` records its start in the
    # database, so `revoke()` can see that it has not started, and cancels it directly.
    if execution.claim.token == 1 and not (may_have_waited and execution.rerun):
        return False
    if not task_states.read(failures.revocation_key(ctx.job_id)):
        return False
    operations.cancel(Q(pk=ctx.job_id))
    return True
