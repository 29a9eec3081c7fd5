"""Makes an ordinary job of a `django.tasks` task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

from asgiref.sync import sync_to_async
from django.db import InterfaceError, OperationalError
from django.utils import timezone

from .. import compat, payloads
from ..declare.adapters import Adapter
from ..declare.jobspec import DeclaredJob
from ..declare.results import unstorable, why_missing
from ..declare.schedulespec import MARK
from ..exceptions import InvalidPayload, Snooze
from ..execution.context import JobContext, execution_of
from . import results
from .framework import (
    Task,
    TaskContext,
    TaskError,
    TaskResult,
    TaskResultStatus,
    normalize_json,
    task_finished,
    task_started,
)

_running: ContextVar[TaskResult[Any, Any]] = ContextVar("zmsched_task")


class TaskAdapter(Adapter):
    def __init__(self, task: Task[Any, Any]) -> None:
        self.task = task
        self.function = partial(task.func, None) if task.takes_context else task.func
        # Check against the outermost decorator, since it may supply some of the arguments.
        self._signature = compat.signature(task.func, follow_wrapped=False)

    def check(self, arguments: dict[str, Any]) -> None:
        try:
            args, kwargs = results.arguments(cast(Any, normalize_json(arguments)))
            self._signature.bind(*[None] * self.task.takes_context, *args, **kwargs)
        except TypeError as error:
            raise InvalidPayload(str(error)) from None


class TaskJob(DeclaredJob):
    def __init__(self, task: Task[Any, Any], options: Mapping[str, Any], sender: type) -> None:
        self.task, self._sender = task, sender
        own = {"name": task.module_path, "queue": task.queue_name, "priority": int(task.priority)}
        is_async = inspect.iscoroutinefunction(task.func)
        # The backend's `atomic` option applies to every task, but an async one cannot honour it.
        options = {**options, **own, **({"atomic": False} if is_async else {})}
        super().__init__(self._async_function() if is_async else self._sync_function(), options)
        self._function.__module__ = task.func.__module__
        setattr(self, MARK, vars(task.func).get(MARK, ()))

    def _adapter(self) -> Adapter:
        adapter = TaskAdapter(self.task)
        adapter.around = None if inspect.iscoroutinefunction(self.task.func) else self._signalled
        return adapter

    def _sync_function(self) -> Callable[..., Any]:
        def handle(ctx: JobContext, /, **payload: Any) -> Any:
            return _keep(result := _running.get(), _call(result))

        return handle

    @contextmanager
    def _signalled(self, ctx: JobContext) -> Iterator[None]:
        """Send the task's signals outside its transaction, so that receivers cannot affect it."""
        _running.set(result := self._start(ctx))
        try:
            yield
        except BaseException as error:
            self._finish(ctx, result, error)
            raise
        self._finish(ctx, result, None)

    def _async_function(self) -> Callable[..., Any]:
        async def handle(ctx: JobContext, /, **payload: Any) -> Any:
            result = await sync_to_async(self._start)(ctx)
            try:
                value = _keep(result, await _call(result))
            except BaseException as error:
                await sync_to_async(self._finish)(ctx, result, error)
                raise
            await sync_to_async(self._finish)(ctx, result, None)
            return value

        return handle

    def _start(self, ctx: JobContext) -> TaskResult[Any, Any]:
        from ..store.jobs import changes

        payload = ctx.payload
        try:
            job = changes.jobs().get(pk=ctx.job_id)
        except (OperationalError, InterfaceError):
            # Our own query failed before the task began, so try later without using up an attempt.
            raise Snooze(after=1) from None
        result = results.of(job, results.as_enqueued(self.task, job), payload)
        task_started.send_robust(self._sender, task_result=result)
        return result

    def _finish(
        self, ctx: JobContext, result: TaskResult[Any, Any], error: BaseException | None
    ) -> None:
        """Send `task_finished`, unless the job will be retried: receivers take it as final."""
        from ..execution import attempt

        if (outcome := attempt.final_outcome(execution_of(ctx), error)) is None:
            return
        results.update(result, status=TaskResultStatus.SUCCESSFUL, finished_at=timezone.now())
        fault = None
        if failure := outcome.failure:
            fault = TaskError(exception_class_path=failure.class_path, traceback=failure.traceback)
        # An error after `ctx.mark_done()` leaves the job done but without a result, and so does a
        # return value that cannot be stored. Report both to `django.tasks` as a failure.
        elif why := (why_missing(outcome.result_json) if error else _why_unstorable(result)):
            fault = results.lack_of_result(why)
        if fault:
            result.errors.append(fault)
            results.update(result, status=TaskResultStatus.FAILED, _return_value=None)
        task_finished.send_robust(self._sender, task_result=result)


def _call(result: TaskResult[Any, Any]) -> Any:
    context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
    return result.task.func(*context, *result.args, **result.kwargs)


def _why_unstorable(result: TaskResult[Any, Any]) -> str | None:
    """Return why the task's return value cannot be stored, or None if it can.

    `task_finished` is sent before the value is stored, and has to report this failure too.
    """
    try:
        payloads.encode(result.return_value, "the result")
    except InvalidPayload as error:
        return unstorable(str(error))
    return None


def _keep(result: TaskResult[Any, Any], returned: object) -> Any:
    results.update(result, _return_value=(value := results.as_json(returned)))
    return value
