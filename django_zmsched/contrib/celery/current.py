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
    #: The task's message to itself, to start or retry. It is run by this job, not a new one.
    held: TaskMessage | None = None
    #: The latest state, such as STARTED, that the task reported to the result backend.
    meta: dict[str, Any] | None = None
    #: In the job that waits for a chord: the id of the member to name as the callback's parent.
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
