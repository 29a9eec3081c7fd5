"""Reports a job that was cancelled, expired or crashed to Celery, as the matching exception."""

from typing import Any

from celery import signals, states
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from ...declare import registry
from ...models import Job
from ...store.jobs import lifecycle
from . import internals, task_states
from .messages import TaskMessage
from .worker_signals import HOSTNAME


def records_start(name: str) -> bool:
    """Whether jobs of this name store that their handler has started (those with `rerun=False`)."""
    spec = registry.project().jobs.get(name)
    return spec is not None and not spec.rerun


def may_have_begun(job: Job) -> bool:
    """Whether the handler of a job that was claimed may have started.

    If the job is not one that records its start, we cannot tell, and so the answer is True.
    """
    return job.crashes >= lifecycle.MAY_HAVE_RUN or not records_start(job.name)


def revocation_key(job_id: object) -> str:
    """Return the key of the `TaskState` row that marks this job as revoked.

    The row is written when `revoke()` leaves the job unfinished, because a replica has claimed it.
    """
    return f"revoked:{job_id}"


def error_of(job: Job) -> Any:
    if job.reason == "expired":
        return TaskRevokedError("expired")
    if job.reason == "requested":
        return TaskRevokedError("terminated" if _was_terminated(job) else "revoked")
    if job.error_type == "TimeoutError" and job.timed_out_token is not None:
        return TimeLimitExceeded(job.options.timeout or job.error_message)
    why = f"{job.error_type}: {job.error_message}" if job.error_type else job.reason
    return WorkerLostError(why) if job.reason != "gave-up" else Exception(why)


def _was_terminated(job: Job) -> bool:
    was_claimed = job.claim_id is not None and job.revoked_claim_id == job.claim_id
    return was_claimed and may_have_begun(job) and not task_states.read(revocation_key(job.id))


def report(task: Any, message: TaskMessage, error: Exception) -> None:
    """Store a failure and call errbacks and receivers. A time limit also calls the task's hooks."""
    request, einfo = internals.context(message.request(HOSTNAME)), internals.info_of(error)
    stores = internals.stores_errors(task, request)
    task.backend.mark_as_failure(message.id, error, request=request, store_result=stores)
    call = {"task_id": message.id, "args": message.args, "kwargs": message.kwargs}
    task.request_stack.push(request)
    try:
        failure = {"exception": error, "traceback": einfo.traceback, "einfo": einfo}
        signals.task_failure.send(sender=task, **call, **failure)
        if isinstance(error, TimeLimitExceeded):
            task.on_failure(error, *call.values(), einfo)
            task.after_return(states.FAILURE, error, *call.values(), None)
    finally:
        task.request_stack.pop()
