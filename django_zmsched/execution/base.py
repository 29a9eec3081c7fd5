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
    """One call of a handler. Its defaults are class attributes, so that it is quick to make."""

    name: str
    handler: Handler
    signal: AbortSignal
    #: Is called in a new thread at a timeout or a lost lease, while the handler may still run.
    report_interruption: Callable[[Any], object]
    atomic = False
    #: Whether the handler may be called again after it was cut short.
    rerun = True
    timeout: float | None = None
    #: Whether `record_start` has a statement to send.
    records_start = False
    #: Whether the handler runs in a child process, and the seconds from an abort to its kill.
    isolated, kill_after = False, 0.0
    #: The runner that borrows a child process. Only an isolated job has one.
    process_runner: "Runner"
    #: Whether the handler was not called, because the database had no connection for it.
    lacks_connection = False
    #: A runner may set these: how many `atomic()` blocks were open before the handler was called,
    #: and a function to call after each checkpoint.
    callers_blocks = 0
    after_checkpoint: Callable[[], object] | None = None
    #: The thread that calls the handler, and its task if it is async.
    thread_id = 0
    task: "asyncio.Task[Any] | None" = None
    #: Is awaited with an async handler's error, or None, when the handler ends. It may raise.
    wind_up: Callable[[BaseException | None], Awaitable[None]] | None = None

    #: The monotonic times at which the handler began, ended and timed out.
    began: float | None = None
    ended: float | None = None
    timed_out_at: float | None = None
    result: Any = None
    error: BaseException | None = None
    #: The error of a timeout or a lost lease. It counts, whatever the handler goes on to do.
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
        """Run last in an atomic handler's transaction, and raise if that must roll back."""

    def record_start(self) -> bool:
        """Store what has to precede the handler's call. Returns whether it may be called."""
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
        """Raise if a handler that has returned has failed all the same, as by its timeout."""
        self.raise_if_timed_out()

    def time_out(self) -> None:
        self.timed_out_at = time.monotonic()
        self.interrupt("timeout", self._timeout_error())

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(f"{self.name} ran past its timeout of {self.timeout:g} s")

    def interrupt(self, reason: str, error: Exception) -> None:
        """Abort the handler, and report `error` as its failure unless it was aborted before."""
        try:
            if not self.signal.aborted:
                self.interruption = error
                self._reporter = threads.run_once("report", self.report_interruption, self)
        finally:
            abort(self.signal, reason)

    def cancel(self, task: "asyncio.Task[Any]") -> None:
        """Cancel an aborted async handler. This is called on the handler's event loop."""
        task.cancel()

    def await_report(self) -> None:
        """Wait until an interruption has been reported, so that the end is reported later."""
        if self._reporter:
            self._reporter.join()


class Runner(Protocol):
    """A place where a handler can be called: a slot, a child process, or the caller's thread."""

    def start(self, execution: Any) -> bool:
        """Get what the handler needs, and record its start. Returns whether it may be called."""

    def call(self, execution: Any) -> None:
        """Call the handler, and keep in the execution what it returned or raised."""

    def clean_up(self, execution: Any) -> None:
        """Undo what the handler has left behind, such as an open transaction."""
