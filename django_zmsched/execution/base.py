"""One call of a handler, a job's or a schedule's alike: its signal, its timeout and its end."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from .. import clock
from ..common import current, threads
from ..common.watchdog import Alarm
from ..declare.handlers import Handler
from .context import AbortSignal, Context, abort


class Execution(ABC):
    """Defaults are on the class, since one is made for every job."""

    name: str
    handler: Handler
    signal: AbortSignal
    #: Called at once, in a thread of its own, if it is interrupted. The handler may still run.
    report_interruption: Callable[[Any], object]
    atomic = False
    #: Whether it may be run again after it was cut short.
    rerun = True
    timeout: float | None = None
    #: Whether `record_start` has a statement to send.
    records_start = False
    #: Whether it runs in a child, and how long after an abort that is killed.
    isolated, kill_after = False, 0.0
    #: Only an isolated job has this: the runner that borrows a child for it.
    process_runner: "Runner"
    #: Whether it was not started, because the database had no connection for it.
    lacks_connection = False
    #: For a runner to set. The `atomic()` blocks are those that were open before the handler.
    callers_blocks = 0
    after_checkpoint: Callable[[], object] | None = None
    #: The thread that calls the handler, and its task if it is async.
    thread_id = 0
    task: "asyncio.Task[Any] | None" = None
    #: Awaited when an async handler has ended, with its error. It may raise another.
    wind_up: Callable[[BaseException | None], Awaitable[None]] | None = None

    #: Monotonic times.
    began: float | None = None
    ended: float | None = None
    timed_out_at: float | None = None
    result: Any = None
    error: BaseException | None = None
    #: The timeout, or the lost lease, that ended it whatever the handler went on to do.
    interruption: Exception | None = None
    _alarm: Alarm | None = None
    _reporter: threading.Thread | None = None

    @abstractmethod
    def context(self) -> Context: ...

    @abstractmethod
    def call(self, ctx: Context) -> Any:
        """Call the handler with its arguments."""

    @abstractmethod
    def guard_commit(self) -> None:
        """The last statement of an atomic handler's transaction. It raises to roll that back."""

    def record_start(self) -> bool:
        """Write what must be stored before the handler is called. False if it must not be."""
        return True

    def begin(self) -> Context:
        self.began, self.thread_id = time.monotonic(), threading.get_ident()
        current.context.set(ctx := self.context())
        if self.timeout is not None and not self.atomic:
            self.start_timer()
        return ctx

    def start_timer(self) -> None:
        if self.timeout is not None:
            self._alarm = Alarm(self.timeout, self.time_out, clock.current())

    def stop_timer(self) -> None:
        if self._alarm:
            self._alarm.ring_if_due()
            self._alarm.cancel()

    def raise_if_timed_out(self) -> None:
        if self._alarm:
            self._alarm.ring_if_due()
            if self.timed_out_at is not None:
                raise self._timeout_error()

    def accept_return(self) -> None:
        """Raise if a handler that has returned has not succeeded."""
        self.raise_if_timed_out()

    def time_out(self) -> None:
        self.timed_out_at = time.monotonic()
        self.interrupt("timeout", self._timeout_error())

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(f"{self.name} ran past its timeout of {self.timeout:g} s")

    def interrupt(self, reason: str, error: Exception) -> None:
        """Abort it and, unless it was aborted before, count that as its failure."""
        try:
            if not self.signal.aborted:
                self.interruption = error
                self._reporter = threads.run_once("report", self.report_interruption, self)
        finally:
            abort(self.signal, reason)

    def cancel(self, task: "asyncio.Task[Any]") -> None:
        """On its loop, once an async handler has been aborted."""
        task.cancel()

    def await_report(self) -> None:
        """So that an interruption is always reported before the end is."""
        if self._reporter:
            self._reporter.join()


class Runner(Protocol):
    """A place where a handler can be called: a slot, a child process, or the caller's thread."""

    def start(self, execution: Any) -> bool:
        """Get what the handler needs, and record its start. False if it must not be called."""

    def call(self, execution: Any) -> None:
        """Call the handler, and keep in the execution what it returned or raised."""

    def clean_up(self, execution: Any) -> None:
        """Undo what the handler has left behind, such as an open transaction."""
