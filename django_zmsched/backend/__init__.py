"""A backend for `django.tasks`. It may be built before models load, so it imports them late."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import UUID

from django.core.checks import CheckMessage, Error

from .. import conf
from ..common import values
from ..declare import djangotasks, jobspec, registry
from ..declare.prepared import prepare, read_options
from ..declare.stored_options import StoredOptions
from . import results
from .framework import BaseTaskBackend, Task, TaskResult, TaskResultDoesNotExist, task_enqueued
from .jobs import TaskAdapter, TaskJob

__all__ = ["ZmschedBackend"]

_OPTIONS = {
    option: jobspec.DEFAULTABLE[option]
    for option in ("attempts", "backoff", "retry_on", "timeout", "atomic", "isolated")
}
_jobs_by_function: Callable[[], dict[Callable[..., Any], TaskJob]] = conf.cached(dict)


class ZmschedBackend(BaseTaskBackend):
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def enqueue(
        self, task: Task[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskResult[Any, Any]:
        from ..enqueueing import api

        self.validate_task(task)
        job = djangotasks.job_of(_as_declared(task))
        assert isinstance(job, TaskJob)
        registry.expect(job)
        # Pass a queue only if the caller changed it, so that ROUTES applies otherwise.
        queue = None if task.queue_name == job.task.queue_name else task.queue_name
        options = {"queue": queue, "priority": int(task.priority), "due_at": task.run_after}
        payload, spec = results.payload(args, kwargs), jobspec.spec_of(job)
        prepared = prepare(job.name, spec, payload, read_options(options))
        if self.alias != job.task.backend:
            own = self._job_options([])
            timeout = own.get("timeout", spec.timeout) or math.inf
            others = {"backend": self.alias}
            prepared.options = StoredOptions(own["attempts"], timeout, others=others)
        result = results.of(row := api.accept(prepared), task, payload)
        task_enqueued.send(type(self), task_result=result)
        return results.of(row, task, payload) if api.run_if_eager(row) else result

    def get_result(self, result_id: str) -> TaskResult[Any, Any]:
        from ..models import Job
        from ..store import db

        try:
            job = db.rows(Job).get(pk=UUID(str(result_id)))
        except (ValueError, Job.DoesNotExist):
            raise TaskResultDoesNotExist(result_id) from None
        # The task is looked up, never imported, so that a row cannot name an arbitrary function.
        spec = registry.spec_named(job.name)
        if spec is None or not isinstance(adapter := spec.handler.adapter, TaskAdapter):
            raise TaskResultDoesNotExist(result_id)
        return results.of(job, results.as_enqueued(adapter.task, job), job.payload)

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        self._job_options(problems := list[str]())
        return [Error(f"TASKS[{self.alias!r}]: {each}", id="zmsched.E002") for each in problems]

    def _job_options(self, problems: list[str]) -> dict[str, Any]:
        return {"attempts": 1, **values.read_all(self.options, _OPTIONS, problems)}

    def declare_job(self, task: Task[Any, Any]) -> TaskJob:
        """Return the job that runs this task. All tasks made from one function share one job."""
        if task.func not in (jobs := _jobs_by_function()):
            task = _as_declared(task)
            jobs.setdefault(task.func, TaskJob(task, self._job_options([]), type(self)))
        return jobs[task.func]


def _as_declared(task: Task[Any, Any]) -> Task[Any, Any]:
    found: Any = getattr(sys.modules.get(task.func.__module__), task.func.__name__, None)
    return found if djangotasks.function_of(found) is task.func else task
