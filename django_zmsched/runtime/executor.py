"""Runs a handler, a schedule's or a job's alike: context, timeout, middleware, transaction."""

import asyncio
import contextvars
import inspect
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from asgiref.sync import async_to_sync
from django.db import DatabaseError, connections
from django.db.transaction import TransactionManagementError

from .. import clock, context, middleware
from ..context import AbortSignal, Context
from ..handlers import Handler
from ..store import db
from .watchdog import Alarm


class Execution(ABC):
    """One run of a handler. Defaults are on the class, since one is made for every job."""

    name: str
    handler: Handler
    signal: AbortSignal
    atomic = False
    timeout: float | None = None

    #: Monotonic times.
    began: float | None = None
    ended: float | None = None
    timed_out_at: float | None = None
    result: Any = None
    error: BaseException | None = None
    _alarm: Alarm | None = None
    _reporter: threading.Thread | None = None

    @abstractmethod
    def context(self) -> Context: ...

    @abstractmethod
    def call(self, ctx: Context) -> Any: ...

    @abstractmethod
    def seal(self) -> None:
        """The last statement of an atomic run's transaction, which raises if it may not commit."""

    @abstractmethod
    def on_timeout(self, error: TimeoutError) -> None:
        """Called at once, in a thread of its own, while the handler may still be running."""

    @abstractmethod
    def on_end(self) -> None: ...

    def check_timeout(self) -> None:
        if self._alarm:
            self._alarm.ring_if_due()
            if self.timed_out_at is not None:
                raise self._timeout_error()

    def end(self) -> None:
        self.ended = time.monotonic()
        if self._reporter:
            self._reporter.join()
        self.on_end()

    def _begin(self) -> Context:
        self.began = time.monotonic()
        context.active.set(ctx := self.context())
        if self.timeout is not None and not self.atomic:
            self._start_timing()
        return ctx

    def _start_timing(self) -> None:
        if self.timeout is not None:
            self._alarm = Alarm(self.timeout, self._time_out, clock.current())

    def _stop_timing(self) -> None:
        if self._alarm:
            self._alarm.ring_if_due()
            self._alarm.cancel()

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(f"{self.name} ran past its timeout of {self.timeout:g} s")

    def _time_out(self) -> None:
        self.timed_out_at = time.monotonic()
        first = not self.signal.aborted
        self.signal._abort("timeout")
        if first:
            self._reporter = aside(self.on_timeout, self._timeout_error())


def aside(function: Callable[..., object], *args: object) -> threading.Thread:
    """Call it from a thread that nothing else depends on, and that leaves no connection open."""

    def call() -> None:
        try:
            function(*args)
        finally:
            connections.close_all()

    thread = threading.Thread(target=call, name="zmsched-aside", daemon=True)
    thread.start()
    return thread


def run(execution: Execution) -> None:
    """Call it in a `contextvars.Context` of its own, so that nothing leaks to the next run."""
    try:
        ctx = execution._begin()
        if middleware.hooks()[1] or execution.handler.around:
            with _around(execution, ctx):
                _call(execution, ctx)
        else:
            _call(execution, ctx)
    except BaseException as error:
        execution.error = error
    execution._stop_timing()


def _call(execution: Execution, ctx: Context) -> None:
    if execution.atomic:
        with db.write():
            execution._start_timing()  # Only now: on SQLite, it has waited its turn to write.
            _keep(execution, execution.call(ctx))
            execution.seal()
            execution._stop_timing()
    else:
        _keep(execution, execution.call(ctx))


def _keep(execution: Execution, result: Any) -> None:
    if result is not None and inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{execution.name} returned a coroutine, which nothing would run; "
            "a decorator around an async def must itself be async def"
        )
    execution.result = result
    execution.check_timeout()


async def run_async(execution: Execution) -> None:
    """Await it as a task of its own, which has its own context and can be cancelled."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    try:
        ctx = execution._begin()
        execution.signal._listeners = (lambda: loop.call_soon_threadsafe(task.cancel),)
        execution.signal.raise_if_aborted()
        if middleware.hooks()[1]:
            with _around(execution, ctx):
                _keep(execution, await execution.call(ctx))
        else:
            _keep(execution, await execution.call(ctx))
    except BaseException as error:
        execution.error = error
    execution._stop_timing()
    execution.signal._listeners = ()


@contextmanager
def _around(execution: Execution, ctx: Context) -> Iterator[None]:
    with ExitStack() as stack:
        for around in filter(None, [*middleware.hooks()[1], execution.handler.around]):
            stack.enter_context(around(ctx))
        try:
            yield
        except BaseException as error:
            execution.error = error  # It stands even if a middleware swallows it.
            if isinstance(error, asyncio.CancelledError):
                execution.check_timeout()
            raise


def run_here(execution: Execution) -> None:
    """Run it in the calling thread, on that thread's connections."""
    own = contextvars.Context()
    own.run(clock.given.set, clock.given.get())
    link = db.connection()
    savepoint = link.savepoint()
    if execution.handler.is_async:
        own.run(async_to_sync(run_async), execution)
    else:
        own.run(run, execution)
    # A failed query must not spoil the caller's transaction, in which the failure is recorded.
    if savepoint and (link.needs_rollback or isinstance(execution.error, DatabaseError)):
        execution.error = execution.error or TransactionManagementError(
            "the handler caught a failed query inside the caller's transaction, so all its writes "
            "were rolled back; put that query in transaction.atomic()"
        )
        link.needs_rollback = False
        link.savepoint_rollback(savepoint)
    if savepoint:
        link.savepoint_commit(savepoint)


def must_run_here() -> bool:
    """Other threads can neither see into the caller's transaction nor share SQLite's memory."""
    link: Any = db.connection()
    return bool(link.in_atomic_block or (link.vendor == "sqlite" and link.is_in_memory_db()))
