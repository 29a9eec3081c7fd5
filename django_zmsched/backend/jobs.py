"""Makes an ordinary job of a task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from asgiref.sync import sync_to_async
from django.db import InterfaceError, OperationalError
from django.utils import timezone

from .. import conf
from ..context import JobContext
from ..exceptions import InvalidPayload, Snooze
from ..handlers import Handler
from ..jobspec import DeclaredJob, JobSpec
from ..schedulespec import MARK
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

if TYPE_CHECKING:
    from ..runtime.attempt import Attempt

_running: ContextVar[TaskResult[Any, Any]] = ContextVar("zmsched_task")


@conf.cached
def declared() -> dict[Callable[..., Any], TaskJob]:
    return {}


@dataclass(frozen=True)
class TaskHandler(Handler):
    task: Task[Any, Any]
    signature: inspect.Signature

    def check(self, arguments: object) -> None:
        super().check(arguments)
        try:
            args, kwargs = results.arguments(cast(Any, normalize_json(arguments)))
            self.signature.bind(*[None] * self.task.takes_context, *args, **kwargs)
        except TypeError as error:
            raise InvalidPayload(str(error)) from None


class TaskJob(DeclaredJob):
    def __init__(self, task: Task[Any, Any], options: Mapping[str, Any], sender: type) -> None:
        self.task, self._sender = task, sender
        own = {"name": task.module_path, "queue": task.queue_name, "priority": int(task.priority)}
        is_async = inspect.iscoroutinefunction(task.func)
        # One setting covers every task, and an async one cannot have a transaction.
        options = {**options, **own, **({"atomic": False} if is_async else {})}
        super().__init__(self._async_handler() if is_async else self._handler(), options)
        self._function.__module__ = task.func.__module__
        setattr(self, MARK, vars(task.func).get(MARK, ()))

    def _read(self) -> tuple[JobSpec | None, list[str]]:
        spec, problems = super()._read()
        if spec and not isinstance(spec.handler, TaskHandler):
            # Of the outermost function, since a decorator may supply some of the arguments.
            signature = inspect.signature(self.task.func, follow_wrapped=False)
            plain = replace(spec.handler, around=None if spec.handler.is_async else self._signalled)
            handler = TaskHandler(**vars(plain), task=self.task, signature=signature)
            self._reading = replace(spec, handler=handler), problems
        return self._reading

    def _handler(self) -> Callable[..., Any]:
        def handle(ctx: JobContext, /, **payload: Any) -> Any:
            return _keep(result := _running.get(), _call(result))

        return handle

    @contextmanager
    def _signalled(self, ctx: JobContext) -> Iterator[None]:
        """Outside the task's transaction, whose fate a receiver must neither share nor decide."""
        _running.set(result := self._start(ctx))
        try:
            yield
        except BaseException as error:
            self._finish(ctx, result, error)
            raise
        self._finish(ctx, result, None)

    def _async_handler(self) -> Callable[..., Any]:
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
        from ..store import changes

        payload = cast("Attempt", ctx._owner).arguments()
        try:
            job = changes.jobs().get(pk=ctx.job_id)
        except (OperationalError, InterfaceError):
            # The query is ours, and must not cost a task that has not begun its only attempt.
            raise Snooze(after=1) from None
        result = results.of(job, results.as_enqueued(self.task, job), payload)
        task_started.send_robust(self._sender, task_result=result)
        return result

    def _finish(
        self, ctx: JobContext, result: TaskResult[Any, Any], error: BaseException | None
    ) -> None:
        """The framework's statuses are final, so an attempt that another follows sends nothing."""
        from ..runtime import observers

        attempt = cast("Attempt", ctx._owner)
        if attempt.committed:
            error, retried = None, False
        elif ctx.signal.reason == "timeout":
            error, retried = attempt._timeout_error(), True
        elif ctx.signal.aborted or isinstance(error, Snooze):
            return
        else:
            retried = error is not None and not attempt.gives_up(error)
        if retried and ctx.attempt < attempt.allowed:
            return
        status = TaskResultStatus.SUCCESSFUL
        if error is not None:
            status, failure = TaskResultStatus.FAILED, observers.failure(error)
            result.errors.append(
                TaskError(exception_class_path=failure.class_path, traceback=failure.traceback)
            )
        results.update(result, status=status, finished_at=timezone.now())
        task_finished.send_robust(self._sender, task_result=result)


def _call(result: TaskResult[Any, Any]) -> Any:
    context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
    return result.task.func(*context, *result.args, **result.kwargs)


def _keep(result: TaskResult[Any, Any], returned: object) -> Any:
    results.update(result, _return_value=(value := results.as_json(returned)))
    return value
