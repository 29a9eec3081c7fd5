"""Tells Celery of the ends that its tracer cannot see, as a worker's main process would."""

from uuid import UUID

from celery import signals
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from ...models import Job
from ...store import db
from . import messages, results
from .adoption import adoptions
from .worker_signals import HOSTNAME

#: The task has raised, inside the tracer.
_SEEN = ("gave-up", "rejected")


def note(job_id: UUID, name: str, reason: str) -> None:
    takers = [each for each in adoptions.values() if each.takes(name) and name in each.app.tasks]
    if reason in _SEEN or not takers:
        return
    job, task = db.rows(Job).get(pk=job_id), takers[-1].app.tasks[name]
    if messages.SENT not in (payload := messages.decode(job.payload_json)):
        return
    message, error = messages.Message.of(payload), results.error_of(job)
    if isinstance(error, TaskRevokedError):
        request = Context(message.request(HOSTNAME))
        task.backend.mark_as_revoked(message.id, *error.args, request=request)
        how = {"terminated": job.revoked_claim_id is not None, "expired": reason == "expired"}
        signals.task_revoked.send(sender=task, request=request, signum=None, **how)
    else:
        results.fail(task, message, error)
        call = {"task_id": message.id, "args": message.args, "kwargs": message.kwargs}
        signals.task_failure.send(sender=task, exception=error, traceback=None, einfo=None, **call)
