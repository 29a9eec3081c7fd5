"""All our uses of asyncio's undocumented internals. Each has a test, to catch Python's changes."""

import asyncio
import gc
from collections.abc import Iterator
from contextvars import Context
from itertools import pairwise
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
)
from typing import Any

#: For each type of awaitable, the attributes that hold its frame and what it awaits.
_AWAITABLES: dict[type, tuple[str, str]] = {
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
}

#: The (module, function) pairs in which a task waits for tasks that it has started itself.
_AWAIT_OWN_TASKS = {
    ("asyncio.taskgroups", "__aexit__"),
    ("asyncio.tasks", "_wait_for_one"),
    ("anyio._backends._asyncio", "__aexit__"),
}


def awaited_future(task: "asyncio.Task[Any]") -> "asyncio.Future[Any] | None":
    """Return what a task is blocked on, or None if it can run."""
    future: asyncio.Future[Any] | None = getattr(task, "_fut_waiter", None)
    return None if future is None or future.done() else future


def has_returned(task: "asyncio.Task[Any]") -> bool:
    """Whether a finished task succeeded.

    We avoid `task.exception()`, since calling it would stop asyncio from logging "Task exception
    was never retrieved".
    """
    return not task.cancelled() and getattr(task, "_exception", None) is None


def coroutines(task: "asyncio.Task[Any]") -> Iterator[tuple[object, FrameType]]:
    """Yield a suspended task's coroutines and generators with their frames, outermost first."""
    awaited: Any = task.get_coro()
    while awaited is not None:
        if names := _AWAITABLES.get(type(awaited)):
            if frame := getattr(awaited, names[0]):
                yield awaited, frame
            awaited = getattr(awaited, names[1])
        else:  # Wrappers from `anext()` and `__await__()` hide their coroutine, so ask the gc.
            wrapped = (each for each in gc.get_referents(awaited) if type(each) in _AWAITABLES)
            awaited = next(wrapped, None)


def blocker(task: "asyncio.Task[Any]") -> object:
    """Return the lock, event or queue that blocks a task, or a list of the futures it awaits.

    The list is empty if it waits in a task group or `as_completed`. None means the task can run.
    """
    if (future := awaited_future(task)) is None:
        return None
    for _, frame in coroutines(task):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module in ("asyncio.locks", "asyncio.queues"):
            return frame.f_locals["self"]
        if (module, function) in _AWAIT_OWN_TASKS:
            return []
        if module == "asyncio.tasks" and function == "_wait":
            return [each for one in frame.f_locals["fs"] for each in _members(one)]
        if module == "asyncio.tasks" and asyncio.isfuture(inner := frame.f_locals.get("fut")):
            return _members(inner)
    return _members(future)


def _members(future: "asyncio.Future[Any]") -> "list[asyncio.Future[Any]]":
    gathered = getattr(future, "_children", None)
    return [future] if gathered is None else [each for one in gathered for each in _members(one)]


def entered(coroutine: object) -> Iterator[object]:
    """Yield the context managers that a suspended coroutine has entered by `async with`."""
    stack = gc.get_referents(coroutine) if type(coroutine) in _AWAITABLES else []
    for each, following in pairwise([*stack, None]):
        if isinstance(each, MethodType | FunctionType) and each.__name__ == "__aexit__":
            # From Python 3.14, `__aexit__` is unbound, and its object is the next one on the stack.
            yield getattr(each, "__self__", following)


def is_raced(task: "asyncio.Task[Any]") -> bool:
    """Whether `asyncio.wait` or `as_completed` is waiting for the task."""
    callbacks = getattr(task, "_callbacks", None) or ()
    names = ("_on_completion", "_handle_completion")
    return any(getattr(callback, "__name__", "") in names for callback, _ in callbacks)


def timeouts(loop: asyncio.AbstractEventLoop) -> Iterator[tuple[Context, object]]:
    """Yield each running `asyncio.timeout()`, `wait_for()` or `wait(timeout=)`.

    Each item pairs its contextvars context with the task or future it would interrupt, if known.
    """
    for timer in getattr(loop, "_scheduled", ()):
        name = getattr(timer._callback, "__name__", "")
        if name in ("_on_timeout", "_handle_timeout", "_release_waiter", "_timeout"):
            task = getattr(getattr(timer._callback, "__self__", None), "_task", None)
            yield timer._context, next(iter(timer._args), task)


def given_to_as_completed(caller: FrameType | None) -> object:
    """If `asyncio.as_completed` is the caller, return the awaitables it was given, or else None."""
    while caller and caller.f_globals.get("__name__", "").startswith("asyncio."):
        if caller.f_code.co_qualname in ("as_completed", "_AsCompletedIterator.__init__"):
            return caller.f_locals.get("fs") or caller.f_locals.get("aws")
        caller = caller.f_back
    return None
