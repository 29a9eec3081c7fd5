"""Tracks the task that runs in this context, and lets async callers reach the database."""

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
    #: A message that the task sent to itself, its first or a retry. It makes no new job.
    held: TaskMessage | None = None
    #: The last state that the task has given the backend.
    meta: dict[str, Any] | None = None
    #: In the job that waits for a chord, this is the member that the body gets as its parent.
    stands_for: str | None = None


run: contextvars.ContextVar[TaskRun | None] = contextvars.ContextVar("zmsched_celery", default=None)


def run_of(task_id: str) -> TaskRun | None:
    return own if (own := run.get()) and own.task_id == task_id else None


def outside_event_loop(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function in another thread if an event loop runs here, where Django refuses queries."""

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
