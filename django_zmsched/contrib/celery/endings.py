"""Tells Celery of the ends that its tracer cannot see, as a worker's main process would."""

from typing import Any
from uuid import UUID

from celery import signals
from celery.exceptions import TaskRevokedError

from ... import payloads
from ...declare import registry
from ...declare.jobspec import DeclaredJob
from ...declare.prepared import Prepared
from ...enqueueing import api, middleware
from ...models import Job
from ...store import db
from . import internals, messages, results
from .adoption import adoptions
from .worker_signals import HOSTNAME

#: The task has raised, inside the tracer.
_SEEN = ("gave-up", "rejected")
REPORT = "django_zmsched.report_celery_end"


def note(job_id: UUID, name: str, reason: str) -> None:
    if reason in _SEEN or not _task(name):
        return
    job = db.rows(Job).get(pk=job_id)
    if job.metadata and middleware.hooks()[1]:
        # Errbacks and receivers need the task's surroundings, such as its tenant.
        later = Prepared(REPORT, payloads.encode({"job_id": str(job_id)}, "payload"), job.queue)
        later.metadata, later.correlation_id = dict(job.metadata), job.correlation_id
        api.submit(later)
    else:
        _tell(job)


def _report(job_id: str) -> None:
    if job := db.rows(Job).filter(pk=job_id, state__in=["dead", "cancelled"]).first():
        _tell(job)


_REPORTER = DeclaredJob(_report, {"name": REPORT, "attempts": 1, "atomic": False})


def reporters() -> list[DeclaredJob]:
    return [_REPORTER] if middleware.hooks()[1] else []


def _task(name: str) -> Any:
    takers = [each for each in adoptions.values() if each.takes(name)]
    if takers and not any(name in each.app.tasks for each in takers):
        registry.project()  # A web process has not imported the tasks that it never sends.
    return next((each.app.tasks[name] for each in takers[::-1] if name in each.app.tasks), None)


def _tell(job: Job) -> None:
    if (task := _task(job.name)) is None:
        return
    payload, error = messages.decode(job.payload_json), results.error_of(job)
    if messages.SENT in payload:
        message = messages.Message.of(payload)
    else:
        message = messages.Message.of_unsent(job.name, str(job.id), payload)
    if isinstance(error, TaskRevokedError):
        request = internals.context(message.request(HOSTNAME))
        task.backend.mark_as_revoked(message.id, *error.args, request=request)
        how = {"terminated": job.revoked_claim_id is not None, "expired": job.reason == "expired"}
        signals.task_revoked.send(sender=task, request=request, signum=None, **how)
    else:
        results.fail(task, message, error)
