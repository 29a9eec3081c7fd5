"""Makes an ordinary job of a task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from asgiref.sync import sync_to_async
from django.utils import timezone

from .. import conf
from ..context import JobContext
from ..exceptions import GiveUp, InvalidPayload, Retry, Snooze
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
            signature = inspect.signature(self.task.func)
            handler = TaskHandler(**vars(spec.handler), task=self.task, signature=signature)
            self._reading = replace(spec, handler=handler), problems
        return self._reading

    def _handler(self) -> Callable[..., Any]:
        def handle(ctx: JobContext, /, **payload: Any) -> Any:
            result = self._start(ctx, payload)
            try:
                value = results.as_json(_call(result))
            except BaseException as error:
                self._finish(ctx, result, None, error)
                raise
            self._finish(ctx, result, value, None)
            return value

        return handle

    def _async_handler(self) -> Callable[..., Any]:
        async def handle(ctx: JobContext, /, **payload: Any) -> Any:
            result = await sync_to_async(self._start)(ctx, payload)
            try:
                value = results.as_json(await _call(result))
            except BaseException as error:
                await sync_to_async(self._finish)(ctx, result, None, error)
                raise
            await sync_to_async(self._finish)(ctx, result, value, None)
            return value

        return handle

    def _start(self, ctx: JobContext, payload: dict[str, Any]) -> TaskResult[Any, Any]:
        from ..store import changes

        job = changes.jobs().get(pk=ctx.job_id)
        result = results.of(job, results.as_enqueued(self.task, job), payload)
        task_started.send_robust(self._sender, task_result=result)
        return result

    def _finish(
        self, ctx: JobContext, result: TaskResult[Any, Any], value: Any, error: BaseException | None
    ) -> None:
        """The framework's statuses are final, so an attempt that another follows sends nothing."""
        from ..runtime import observers

        attempt = cast("Attempt", ctx._owner)
        if ctx.signal.reason == "timeout":
            error, retried = attempt._timeout_error(), True
        elif ctx.signal.aborted or isinstance(error, Snooze):
            return
        else:
            expected = isinstance(error, (Retry, *attempt.spec.retry_on))
            retried = expected and not isinstance(error, GiveUp)
        if retried and ctx.attempt < attempt.allowed:
            return
        status = TaskResultStatus.SUCCESSFUL
        if error is not None:
            status, failure = TaskResultStatus.FAILED, observers.failure(error)
            result.errors.append(
                TaskError(exception_class_path=failure.class_path, traceback=failure.traceback)
            )
        results.update(result, status=status, finished_at=timezone.now(), _return_value=value)
        task_finished.send_robust(self._sender, task_result=result)


def _call(result: TaskResult[Any, Any]) -> Any:
    context: list[Any] = [TaskContext(task_result=result)] if result.task.takes_context else []
    return result.task.func(*context, *result.args, **result.kwargs)
