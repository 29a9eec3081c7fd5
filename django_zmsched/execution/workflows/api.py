"""The methods of `ctx` that keep checkpoints."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import cache
from inspect import iscoroutinefunction
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from ...common import values
from ...common.values import Duration, Errors
from ...declare import followers
from ...declare.prepared import Prepared
from ...exceptions import Failed, InvalidOption

if TYPE_CHECKING:
    from ..jobs import JobExecution
    from .calling import Action

T = TypeVar("T")
MOST_NAMES = 100


class WorkflowCalls:
    __slots__ = ("_execution",)
    _execution: JobExecution

    def step(
        self, name: str, function: Callable[[], T], *, atomic: bool = False, throws: Errors = ()
    ) -> T:
        """Call `function`, or return the result that an earlier run of this job stored.

        With `atomic`, its database writes commit with its checkpoint, so they happen exactly once.
        """
        result: T = self._make("step", name, _step(function, atomic, throws))
        return result

    def sleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> None:
        self._make("sleep", name, _sleep(duration, until))

    def call(self, name: str, job: Prepared[T]) -> T:
        """Enqueue a child job, wait for it, and return its result."""
        result: T = self._make("call", name, _call(job))
        return result

    @overload
    def gather(
        self, name: str, jobs: Iterable[Prepared[T]], *, return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    def gather(
        self, name: str, jobs: Iterable[Prepared[T]], *, return_exceptions: bool
    ) -> list[T | Failed]: ...
    def gather(
        self, name: str, jobs: Iterable[Prepared], *, return_exceptions: bool = False
    ) -> Any:
        """Enqueue child jobs, wait for them all, and return their results in order."""
        return self._make("gather", name, _gather(jobs, return_exceptions))

    def receive(self, name: str, timeout: Duration | None = None) -> Any:
        """Wait for the next event of this name and return its value, or raise `TimeoutError`."""
        return self._make("receive", name, _receive(name, timeout))

    def receive_any(self, *names: str, timeout: Duration | None = None) -> tuple[str, Any]:
        """Wait for the earliest event with one of these names, and return its name and value."""
        event: tuple[str, Any] = self._make("receive_any", *_receive_any(names, timeout))
        return event

    def on_cancel(self, name: str, prepared: Prepared | None) -> None:
        """Keep a job that is enqueued if this one is cancelled or starts over.

        A later call with the same name replaces it, and one with None withdraws it.
        """
        self._make("on_cancel", name, _on_cancel(prepared))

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
        """Await `function`, or return the result that an earlier run of this job stored.

        A sync function runs in a thread. Unless `atomic`, an awaitable that it returns is awaited.
        """
        return await self._amake(name, _step(function, atomic, throws, awaits=not atomic))

    async def asleep(
        self, name: str, duration: Duration | None = None, *, until: datetime | None = None
    ) -> None:
        await self._amake(name, _sleep(duration, until))

    async def acall(self, name: str, job: Prepared[T]) -> T:
        result: T = await self._amake(name, _call(job))
        return result

    @overload
    async def agather(
        self, name: str, jobs: Iterable[Prepared[T]], *, return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    async def agather(
        self, name: str, jobs: Iterable[Prepared[T]], *, return_exceptions: bool
    ) -> list[T | Failed]: ...
    async def agather(
        self, name: str, jobs: Iterable[Prepared], *, return_exceptions: bool = False
    ) -> Any:
        return await self._amake(name, _gather(jobs, return_exceptions))

    async def areceive(self, name: str, timeout: Duration | None = None) -> Any:
        return await self._amake(name, _receive(name, timeout))

    async def areceive_any(self, *names: str, timeout: Duration | None = None) -> tuple[str, Any]:
        event: tuple[str, Any] = await self._amake(*_receive_any(names, timeout))
        return event

    async def aon_cancel(self, name: str, prepared: Prepared | None) -> None:
        await self._amake(name, _on_cancel(prepared))

    def _make(self, method: str, name: str, action: Action) -> Any:
        if self._execution.handler.is_async and _is_on_event_loop():
            raise TypeError(f"{method}() would block the event loop; use await ctx.a{method}()")
        return _later().calling.make(self._execution, values.name(name, "the name"), action)

    async def _amake(self, name: str, action: Action) -> Any:
        return await _later().calling.amake(self._execution, values.name(name, "the name"), action)


@cache
def _later() -> SimpleNamespace:
    """Import these modules late: they need models, and this file loads before Django is set up."""
    from . import calling, steps, waits

    return SimpleNamespace(calling=calling, steps=steps, waits=waits)


def _is_on_event_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _step(
    function: Callable[[], Any], atomic: bool, throws: Errors, *, awaits: bool = False
) -> Action:
    if not callable(function):
        raise values.refuse("a step", "a function, as in lambda: charge(card)", type(function))
    if not awaits and iscoroutinefunction(function):
        raise InvalidOption("an async def can be a step only in astep(), and without atomic=True")
    atomic, listed = values.flag(atomic, "atomic"), values.errors(throws, "throws")
    step: Action = _later().steps.StepAction(function, listed, atomic)
    return step


def _time_left(value: object, what: str) -> timedelta:
    """Read a duration. A negative one counts as zero, since `deadline - now()` may be past."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    is_over = isinstance(seconds, int | float) and seconds < 0
    return timedelta() if is_over else values.span(value, what)


def _sleep(duration: object, until: object) -> Action:
    if (duration is None) == (until is None):
        raise InvalidOption("a sleep takes either a duration or until=")
    end = values.instant(until, "until") if duration is None else _time_left(duration, "duration")
    sleep: Action = _later().waits.Sleep(end)
    return sleep


def _receive(name: object, timeout: object) -> Action:
    return _events("receive", [values.name(name, "the name")], timeout)


def _receive_any(given: tuple[object, ...], timeout: object) -> tuple[str, Action]:
    """Return the checkpoint's name and the wait. Names are sorted, so their order is irrelevant."""
    names = sorted({values.name(each, "each name") for each in given})
    if not 0 < len(names) <= MOST_NAMES:
        raise InvalidOption(f"receive_any() takes 1 to {MOST_NAMES} names, and got {len(names)}")
    if len(name := " | ".join(names)) > 200:
        name = f"{name[:180]} {hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name, _events("any", names, timeout)


def _events(kind: str, names: list[str], timeout: object) -> Action:
    span = values.optional(_time_left)(timeout, "timeout")
    receive: Action = _later().waits.Receive(kind, names, span)
    return receive


def _on_cancel(job: object) -> Action:
    kept = None if job is None else followers.checked(job, "a clean-up")
    on_cancel: Action = _later().waits.OnCancel(kept)
    return on_cancel


def _call(job: object) -> Action:
    if not isinstance(job, Prepared):
        raise values.refuse("a child", "the result of a job's prepare()", job)
    return _gather([job], False, "call")


def _gather(jobs: Iterable[Prepared], return_exceptions: bool, kind: str = "gather") -> Action:
    if isinstance(jobs, str) or not isinstance(jobs, Iterable):
        raise values.refuse("the children", "a list or a generator of prepared jobs", jobs)
    returns = values.flag(return_exceptions, "return_exceptions")
    gather: Action = _later().waits.Children(kind, jobs, returns)
    return gather
