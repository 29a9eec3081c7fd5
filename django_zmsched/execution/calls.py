"""Calls a handler inside its middleware and, if it is atomic, its transaction. It never raises."""

import asyncio
import inspect
import time
from collections.abc import Iterator
from contextlib import AsyncContextDecorator, ContextDecorator, ExitStack, contextmanager
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from asgiref.sync import sync_to_async

from ..declare import middleware
from ..store import db
from .base import Execution
from .context import Context, on_abort
from .workflows import tasks


def call_sync(execution: Execution) -> None:
    """Call a sync handler. Callers give it a new `contextvars.Context`, so that nothing leaks."""
    try:
        ctx = execution.begin()
        execution.signal.raise_if_aborted()
        if middleware.hooks()[1] or execution.handler.adapter.around:
            for guard in middleware.guards():
                guard(ctx)
            with _around(execution, ctx):
                _call(execution, ctx)
        else:
            _call(execution, ctx)
    except BaseException as error:
        execution.error = _from_handler_on(error)
    execution.stop_timer()
    execution.ended = time.monotonic()


async def call_async(execution: Execution) -> None:
    """Await an async handler. Callers give it a new task, so that it alone can be cancelled."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    execution.task = task
    tasks.watch(loop, task)
    try:
        ctx = execution.begin()
        on_abort(execution.signal, lambda: loop.call_soon_threadsafe(execution.cancel, task))
        execution.signal.raise_if_aborted()
        if middleware.hooks()[1]:
            for guard in middleware.guards():
                await sync_to_async(guard)(ctx)
            with _around(execution, ctx):
                await _acall(execution, ctx)
        else:
            await _acall(execution, ctx)
    except BaseException as error:
        execution.error = _from_handler_on(error)
    execution.stop_timer()
    on_abort(execution.signal, None)
    tasks.unwatch(task)
    execution.ended = time.monotonic()


def _from_handler_on(error: BaseException) -> BaseException:
    """Cut this package's frames off the traceback: they help no user, and are slow to format."""
    first = error.__traceback__
    while first and first.tb_frame.f_globals.get("__package__") == __package__:
        first = first.tb_next
    return BaseException.with_traceback(error, first) if first else error


def _call(execution: Execution, ctx: Context) -> None:
    if execution.atomic:
        with db.write():
            # Start the timeout only now, since on SQLite we may have waited for the write lock.
            execution.start_timer()
            _keep(execution, execution.call(ctx))
            execution.guard_commit()
            execution.stop_timer()
    else:
        _keep(execution, execution.call(ctx))


async def _acall(execution: Execution, ctx: Context) -> None:
    try:
        result = await execution.call(ctx)
    except BaseException as error:
        if execution.wind_up:
            await execution.wind_up(error)
        raise
    if execution.wind_up:
        await execution.wind_up(None)
    _keep(execution, result)


def _keep(execution: Execution, result: Any) -> None:
    if result is not None:
        _refuse_unrun_body(execution, result)
    execution.result = result
    execution.accept_return()


def _refuse_unrun_body(execution: Execution, result: Any) -> None:
    """Raise if the handler's body never ran, as the call only made a coroutine or a generator."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{execution.name} returned a coroutine, which nothing would run; "
            "a decorator around an async def must itself be async def"
        )
    lazy = GeneratorType, AsyncGeneratorType, ContextDecorator, AsyncContextDecorator
    if isinstance(result, lazy):
        function = execution.handler.function
        # Look in the closure too, to find a generator behind a decorator that omits `wraps`.
        cells = getattr(function, "__closure__", None) or ()
        inner = [inspect.unwrap(function), *(cell.cell_contents for cell in cells)]
        if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in inner):
            raise TypeError(f"{execution.name} is a generator, so calling it ran none of its body")


@contextmanager
def _around(execution: Execution, ctx: Context) -> Iterator[None]:
    with ExitStack() as stack:
        for around in filter(None, [*middleware.hooks()[1], execution.handler.adapter.around]):
            stack.enter_context(around(ctx))
        try:
            yield
        except BaseException as error:
            execution.error = error  # The handler fails even if a middleware swallows this.
            if isinstance(error, asyncio.CancelledError):
                execution.raise_if_timed_out()
            raise
