"""Converts between a job's row and the `TaskResult` of `django.tasks`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from ..declare.jobspec import dotted_path
from ..declare.results import PENDING
from ..exceptions import Aborted, InvalidPayload
from .framework import Task, TaskError, TaskException, TaskResult, TaskResultStatus, normalize_json

if TYPE_CHECKING:
    from ..models import Job

#: A payload is a dict of the keyword arguments. Positional arguments are a list under this key.
ARGS = "*"

_OF_A_FAILURE = {"class_path", "traceback", "replica", "started_at"}
_STATUSES = {
    "pending": TaskResultStatus.READY,
    "published": TaskResultStatus.READY,
    "running": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
    "dead": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}


def as_json(value: object) -> Any:
    """Return the value as it would be after a JSON round trip: the dict key 1 becomes "1"."""
    return json.loads(json.dumps(normalize_json(value)))


def payload(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(as_json({ARGS: args, **kwargs} if args else kwargs))


def arguments(payload: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    kwargs = dict(payload)
    return kwargs.pop(ARGS, []), kwargs


def as_enqueued(task: Task[Any, Any], job: Job) -> Task[Any, Any]:
    # Reapply the job's options to the task one by one, skipping any that it refuses: the queue may
    # have been removed from the settings, or the job enqueued by name with other options.
    changed: dict[str, Any] = {
        "backend": job.options.others.get("backend"),
        "queue_name": None if job.queue == task.queue_name else job.queue,
        "priority": None if job.priority == task.priority else job.priority,
        "run_after": None if job.due_at == job.enqueued_at else job.due_at,
    }
    for option, value in changed.items():
        with suppress(TaskException, ImproperlyConfigured):
            task = task if value is None else task.using(**{option: value})
    return task


def of(job: Job, task: Task[Any, Any], payload: Mapping[str, Any]) -> TaskResult[Any, Any]:
    status = _STATUSES[job.state]
    # The job has been claimed so that it can be relayed to a broker, but no worker has started it.
    if job.state == "running" and job.started_at is None:
        status = TaskResultStatus.READY
    if job.result_json == PENDING:
        status = TaskResultStatus.RUNNING
    failures = [each for each in job.history if each.keys() >= _OF_A_FAILURE]
    # Keep only the failures since the job was last replayed, which resets `job.attempts`. The
    # history may hold fewer than that, since old entries get trimmed.
    failures = failures[max(0, len(failures) - job.attempts + (job.state == "done")) :]
    errors = [
        TaskError(exception_class_path=each["class_path"], traceback=each["traceback"])
        for each in failures
    ]
    if job.state == "cancelled" or job.reason in ("crashed", "damaged"):
        why = f"The job is {job.state}: {job.reason}"
        errors.append(TaskError(exception_class_path=dotted_path(Aborted), traceback=why))
    if lacking := status == TaskResultStatus.SUCCESSFUL and job.why_no_result:
        status = TaskResultStatus.FAILED
        errors.append(lack_of_result(lacking))
    tries = [(each["replica"], each["started_at"]) for each in failures]
    # A timed-out attempt that is still running is already in `failures`. Do not count it twice.
    running = status == TaskResultStatus.RUNNING and not job.finished
    running = running and job.timed_out_token != job.token
    if running or job.state == "done":
        tries.append((job.replica, job.started_at))
    # `django.tasks` counts attempts by this list's length, so unknown workers are padded with "".
    workers = [""] * (job.attempts + running - len(tries)) + [replica for replica, _ in tries]
    args, kwargs = arguments(payload)
    result: TaskResult[Any, Any] = TaskResult(
        task=task,
        id=str(job.id),
        status=status,
        enqueued_at=job.enqueued_at,
        started_at=tries[0][1] if tries else None,
        last_attempted_at=tries[-1][1] if tries else None,
        finished_at=job.finished_at,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=errors,
        worker_ids=workers,
    )
    value = job.result if status == TaskResultStatus.SUCCESSFUL else None
    return update(result, _return_value=value)


def lack_of_result(why: str) -> TaskError:
    return TaskError(exception_class_path=dotted_path(InvalidPayload), traceback=why)


def update(result: TaskResult[Any, Any], **fields: object) -> TaskResult[Any, Any]:
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # `TaskResult` is frozen. Django does the same.
    return result
