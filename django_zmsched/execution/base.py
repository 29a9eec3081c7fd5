"""What jobs and schedules share when a handler is called: abort signal, timeout and result."""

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
    #: Reports a timeout or a lost lease. It runs in a new thread, as the handler may still be busy.
    report_interruption: Callable[[Any], object]
    atomic = False
    #: Whether the handler may be run again after a crash, a timeout or a shutdown interrupted it.
    rerun = True
    timeout: float | None = None
    #: How many jobs the call is for, which is more than one only for a bulk job.
    job_count = 1
    #: Whether `record_start()` must write to the database before the handler is called.
    records_start = False
    #: Whether the handler runs in a child process, and how many seconds after an abort that process
    #: is killed.
    isolated, kill_after = False, 0.0
    #: Calls the handler in a separate process. It is set only for jobs with `isolated=True`.
    process_runner: "Runner"
    #: Whether the handler was not called, because the database had no connection for it.
    lacks_connection = False
    #: How many `atomic()` blocks were open before the handler began (as in a TestCase), and a
    #: function to call after each workflow checkpoint. The code that runs the handler sets both.
    callers_blocks = 0
    after_checkpoint: Callable[[], object] | None = None
    thread_id = 0
    task: "asyncio.Task[Any] | None" = None
    #: Cleanup to await when an async handler ends. It gets the error or None, and may raise.
    wind_up: Callable[[BaseException | None], Awaitable[None]] | None = None

    #: The monotonic times at which the handler began, ended and timed out.
    began: float | None = None
    ended: float | None = None
    timed_out_at: float | None = None
    result: Any = None
    error: BaseException | None = None
    #: Set at a timeout or a lost lease. The run fails with it, even if the handler later returns.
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
        """Called at the end of an atomic handler's transaction. Raise here to roll it back."""

    def record_start(self) -> bool:
        """Record the start in the database, if needed. Returns whether the handler may run."""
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
        """Raise if a handler that returned normally must still fail, because it had timed out."""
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
        """Wait for the thread that reports a timeout or lost lease, to keep reports in order."""
        if self._reporter:
            self._reporter.join()


class Runner(Protocol):
    """Calls handlers somewhere: in a worker thread, a child process, or the caller's thread."""

    def start(self, execution: Any) -> bool:
        """Get what the handler needs, and record its start. Returns whether it may be called."""

    def call(self, execution: Any) -> None:
        """Call the handler, and keep in the execution what it returned or raised."""

    def clean_up(self, execution: Any) -> None:
        """Undo what the handler has left behind, such as an open transaction."""
