"""The methods of `ctx` that keep checkpoints."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import cache
from inspect import iscoroutinefunction
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, overload

from asgiref.sync import sync_to_async

from ...common import values
from ...common.values import Duration, Errors
from ...declare.prepared import Prepared
from ...exceptions import InvalidOption

if TYPE_CHECKING:
    from ...store.records import Call
    from ..jobs import JobExecution
    from .run import Workflow

T = TypeVar("T")
#: Carries a call out, and returns its result.
Act = Callable[["Workflow", "Call"], Any]


class WorkflowCalls:
    __slots__ = ("_execution",)
    _execution: JobExecution

    def step(
        self, name: str, function: Callable[[], T], *, atomic: bool = False, throws: Errors = ()
    ) -> T:
        """Call `function`, unless an earlier run has. If `atomic`, its writes happen once."""
        result: T = self._make("step", name, _step(function, atomic, throws))
        return result

    def sleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> None:
        self._make("sleep", name, _sleep(duration, until))

    def call(self, name: str, job: Prepared) -> Any:
        """Enqueue a child, wait for it, and return its result."""
        return self._make("call", name, _call(job))[0]

    def gather(
        self, name: str, jobs: Iterable[Prepared], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Enqueue children, wait for them all, and return their results in order."""
        results: list[Any] = self._make("gather", name, _gather(jobs, return_exceptions))
        return results

    def receive(self, name: str, timeout: Duration | None = None) -> Any:
        """Wait for the next event of this name and return its value, or raise `TimeoutError`."""
        return self._make("receive", name, _receive(timeout))

    @overload
    async def astep(
        self, name: str, function: Callable[[], Awaitable[T]], *, throws: Errors = ()
    ) -> T: ...
    @overload
    async def astep(
        self, name: str, function: Callable[[], T], *, atomic: bool = False, throws: Errors = ()
    ) -> T: ...
    async def astep(
        self, name: str, function: Callable[[], Any], *, atomic: bool = False, throws: Errors = ()
    ) -> Any:
        """A plain function is called in a thread. Unless `atomic`, what it returns is awaited."""
        in_thread = _step(function, atomic, throws, awaits=not atomic)
        if atomic:
            return await self._amake("step", name, in_thread)
        workflow, call = await self._abegin("step", name)
        return await _later().steps.astep(workflow, call, function, values.errors(throws, "throws"))

    async def asleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> None:
        await self._amake("sleep", name, _sleep(duration, until))

    async def acall(self, name: str, job: Prepared) -> Any:
        return (await self._amake("call", name, _call(job)))[0]

    async def agather(
        self, name: str, jobs: Iterable[Prepared], *, return_exceptions: bool = False
    ) -> list[Any]:
        results: list[Any] = await self._amake("gather", name, _gather(jobs, return_exceptions))
        return results

    async def areceive(self, name: str, timeout: Duration | None = None) -> Any:
        return await self._amake("receive", name, _receive(timeout))

    def _workflow(self) -> Workflow:
        if self._execution.workflow is None:
            self._execution.workflow = _later().run.Workflow(self._execution)
        return self._execution.workflow

    def _make(self, kind: str, name: str, act: Act) -> Any:
        if self._execution.handler.is_async and _is_on_event_loop():
            raise TypeError(f"{kind}() would block the event loop; use await ctx.a{kind}()")
        workflow = self._workflow()
        return act(workflow, workflow.begin(kind, name))

    async def _abegin(self, kind: str, name: str) -> tuple[Workflow, Call]:
        call = (workflow := self._workflow()).begin(kind, name)
        if not workflow.is_loaded:
            await sync_to_async(workflow.load)()
        return workflow, call

    async def _amake(self, kind: str, name: str, act: Act) -> Any:
        workflow, call = await self._abegin(kind, name)
        if workflow.is_in_memory(call):
            return act(workflow, call)
        return await sync_to_async(act)(workflow, call)


@cache
def _later() -> SimpleNamespace:
    """These need the models, and `JobContext` is imported before Django is set up."""
    from . import run, steps, waits

    return SimpleNamespace(run=run, steps=steps, waits=waits)


def _is_on_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _step(
    function: Callable[[], Any], atomic: bool, throws: Errors, *, awaits: bool = False
) -> Act:
    if not callable(function):
        raise values.refuse("a step", "a function, as in lambda: charge(card)", type(function))
    if not awaits and iscoroutinefunction(function):
        raise InvalidOption("an async def can be a step only in astep(), and without atomic=True")
    atomic, listed = values.flag(atomic, "atomic"), values.errors(throws, "throws")
    return lambda workflow, call: _later().steps.step(
        workflow, call, function, listed, atomic=atomic
    )


def _time_left(value: object, what: str) -> timedelta:
    """`deadline - now()` is negative in the run that wakes, which reads it again."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    is_over = isinstance(seconds, int | float) and seconds < 0
    return timedelta() if is_over else values.span(value, what)


def _sleep(duration: object, until: object) -> Act:
    if (duration is None) == (until is None):
        raise InvalidOption("a sleep takes either a duration or until=")
    end = values.instant(until, "until") if duration is None else _time_left(duration, "duration")
    return lambda workflow, call: _later().waits.sleep(workflow, call, end)


def _receive(timeout: object) -> Act:
    span = values.optional(_time_left)(timeout, "timeout")
    return lambda workflow, call: _later().waits.receive(workflow, call, span)


def _call(job: object) -> Act:
    if not isinstance(job, Prepared):
        raise values.refuse("a child", "the result of a job's prepare()", job)
    return _gather([job], False)


def _gather(jobs: Iterable[Prepared], return_exceptions: bool) -> Act:
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise values.refuse("the children", "a list or a generator of prepared jobs", jobs)
    returns = values.flag(return_exceptions, "return_exceptions")
    return lambda workflow, call: _later().waits.gather(
        workflow, call, jobs, return_exceptions=returns
    )
