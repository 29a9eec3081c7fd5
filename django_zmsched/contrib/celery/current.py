"""Tracks the Celery task that is running, and lets async callers reach the database."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from django.db import connections

from ...execution.context import JobContext
from .messages import TaskMessage

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class TaskRun:
    ctx: JobContext
    name: str
    task_id: str
    #: Celery's count of retries, or -1 until the job has a message.
    retries: int = -1
    #: A message that this job sent for its own task, either to start it or to retry it. It is held
    #: here so that this job runs it, instead of being stored as a new job.
    held: TaskMessage | None = None
    #: The latest state, such as STARTED, that the task reported to the result backend.
    meta: dict[str, Any] | None = None
    #: This is set only in the job that waits for a chord. It is the task id of the chord's last
    #: member, which the callback gets as its `parent_id` instead of this job's task id.
    stands_for: str | None = None


run: contextvars.ContextVar[TaskRun | None] = contextvars.ContextVar("zmsched_celery", default=None)


def run_of(task_id: str) -> TaskRun | None:
    return own if (own := run.get()) and own.task_id == task_id else None


def outside_event_loop(function: Callable[P, T]) -> Callable[P, T]:
    """Run the function in another thread when called from async code, where Django bans queries."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            with ThreadPoolExecutor(1) as thread:
                context = contextvars.copy_context()
                result = thread.submit(lambda: context.run(function, *args, **kwargs))
                thread.submit(context.run, connections.close_all)
                return result.result()
        return function(*args, **kwargs)

    return call
