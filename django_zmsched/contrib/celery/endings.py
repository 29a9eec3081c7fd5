"""Tells Celery when a job is cancelled, expires or crashes, which happens outside its task code."""

import signal
from dataclasses import replace
from typing import Any
from uuid import UUID

from celery import Celery, signals
from celery.exceptions import TaskRevokedError

from ... import encryption, payloads
from ...declare import middleware, registry
from ...declare.adapters import Adapter
from ...declare.jobspec import DeclaredJob
from ...declare.prepared import Prepared
from ...enqueueing import api
from ...exceptions import Snooze
from ...models import Job
from ...models.jobs import FAILED
from ...store import db
from ...store.jobs import new_rows
from . import failures, internals, messages, pools, task_states
from .adoption import Adoption, adoptions
from .worker_signals import HOSTNAME

#: With these reasons the task itself raised, so Celery already knows and need not be told.
_SEEN = ("gave-up", "rejected")
REPORT = "django_zmsched.report_celery_end"
#: A job that ends for one of these reasons ended because its task raised. Celery saw that
#: exception, so it need not be told.
_FIRST = 1000
#: The seconds after which another replica may try a report that this one cannot decrypt.
_WITHOUT_KEY = 10


def note(job_id: UUID, name: str, state: str, reason: str) -> None:
    """Tell Celery that a job is dead or cancelled.

    If this process cannot safely call the task's hooks, enqueue a new job that calls them.
    """
    if not any(each.takes(name) for each in adoptions.values()):
        return
    if (task := _task(name)) is None and name in registry.project().jobs:
        return
    if state == "dead":  # Forget any `revoke()`, so that the job can run if it is replayed.
        task_states.delete(failures.revocation_key(job_id))
    if reason in _SEEN:
        return
    job = db.rows(Job).get(pk=job_id)
    try:
        payload_json, metadata = encryption.decrypt(job.payload_json), dict(job.metadata)
    except encryption.MissingKey:
        if task or job.dedupe_key:  # Leave the hooks to a replica that has the key.
            with db.write():
                new_rows.store_follower(_report_of(job), job.metadata_json or "{}", db.now())
        return
    if task is None and f'"{messages.SENT}"' not in payload_json:
        return
    # The task's failure hooks may need context, such as a tenant, that middleware restores from the
    # job's metadata. Middleware runs only around a job, so call the hooks from a new job.
    needs_surroundings = metadata and middleware.hooks()[1]
    if task is None or needs_surroundings or messages.PACKED in job.options.others:
        is_secret = encryption.is_encrypted(job.payload_json)
        api.submit(replace(_report_of(job), metadata=metadata, encrypted=is_secret))
    else:
        _tell(task, job)


def _report_of(job: Job) -> Prepared:
    arguments = payloads.encode({"job_id": str(job.id)}, "payload")
    return Prepared(REPORT, arguments, job.queue, _FIRST, correlation_id=job.correlation_id)


class _Reporter(DeclaredJob):
    def __init__(self, app: Celery) -> None:
        self._app = app
        options = {"name": REPORT, "attempts": 1, "atomic": False, **pools.isolation(app)}
        super().__init__(_report, options)

    def _adapter(self) -> Adapter:
        adapter = Adapter()
        adapter.pool = pools.of_app(self._app)
        return adapter


def reporter(adoption: Adoption) -> DeclaredJob:
    job: DeclaredJob = adoption.jobs.setdefault(REPORT, _Reporter(adoption.app))
    return job


def _report(job_id: str) -> None:
    job = db.rows(Job).filter(pk=job_id, state__in=FAILED).first()
    if job and (task := _task(job.name)):
        task.app.set_current()
        try:
            _tell(task, job)
        except encryption.MissingKey:
            raise Snooze(_WITHOUT_KEY) from None


def _task(name: str) -> Any:
    takers = [each for each in adoptions.values() if each.takes(name)]
    if takers and not any(name in each.app.tasks for each in takers):
        registry.project()  # Import all tasks, since a web process may not have this one yet.
    return next((each.app.tasks[name] for each in takers[::-1] if name in each.app.tasks), None)


def _tell(task: Any, job: Job) -> None:
    message = messages.of_job(job)
    message.unpack(task.app, job.options)
    error = failures.error_of(job)
    if not isinstance(error, TaskRevokedError):
        failures.report(task, message, error)
        return
    request = internals.context(message.request(HOSTNAME))
    stores = internals.stores_errors(task, request)
    task.backend.mark_as_revoked(message.id, *error.args, request=request, store_result=stores)
    terminated = error.args == ("terminated",)
    how = {"terminated": terminated, "signum": signal.SIGTERM if terminated else None}
    signals.task_revoked.send(sender=task, request=request, expired=job.reason == "expired", **how)
