"""A slot is a thread that runs one handler at a time, and keeps its database connections.

An async handler runs on the process's one event loop, while its slot's thread serves its
`sync_to_async` calls. So async ORM calls run side by side, and none of them reconnects.
"""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache
from itertools import count
from queue import SimpleQueue
from typing import Any, Protocol

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from .. import clock as clocks
from ..clock import Clock
from . import executor
from .executor import Execution
from .links import HandlerLinks

#: A task that starts at once saves two turns of the event loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}


class Source(Protocol):
    def take(self, wait: bool) -> Execution | None:
        """The next execution. With `wait`, None tells the slot to end."""


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A task that a handler left behind may raise these, and they stop a loop.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="zmsched-async", daemon=True).start()
    return loop


_event_loop_lock = threading.Lock()


class _Inbox(Executor):
    """Calls for the slot's thread to make on behalf of an async handler."""

    def __init__(self) -> None:
        self.used = False
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.used = True
        future: Future[Any] = Future()
        self._calls.put((future, lambda: fn(*args, **kwargs)))
        return future

    def serve_until(self, done: Future[Any]) -> None:
        done.add_done_callback(lambda _: self._calls.put(None))
        while call := self._calls.get():
            future, function = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


class Slot(threading.Thread):
    def __init__(self, source: Source, clock: Clock, lease: float, role: str = "job") -> None:
        super().__init__(name="zmsched-slot", daemon=True)
        self._source, self._clock, self._lease, self._role = source, clock, lease, role
        self._inbox = _Inbox()
        self._sensitive = ThreadSensitiveContext()
        SyncToAsync.context_to_thread_executor[self._sensitive] = self._inbox
        self._current: Execution | None = None

    def run(self) -> None:
        clocks.given.set(self._clock)
        clean, links = contextvars.copy_context(), HandlerLinks(self._role, self._lease)
        while execution := self._current or self._source.take(True):
            links.before()
            self._current = None
            if not execution.handler.is_async:
                clean.copy().run(executor.run, execution)
            elif (execution := self._lend(execution)) is None:
                continue
            execution.error = links.after(execution.error)
            execution.end()
        links.close()

    def _lend(self, execution: Execution) -> Execution | None:
        """Returns an execution that has run and is for this thread to end, if there is one."""
        with _event_loop_lock:
            loop = _event_loop(os.getpid())
        self._inbox.used, self._current = False, execution
        stretch = asyncio.run_coroutine_threadsafe(self._stretch(), loop)
        self._inbox.serve_until(stretch)
        last = self._current
        if last is None or last.began is None:
            return None
        self._current = None
        if stretch.cancelled():
            last.error = last.error or asyncio.CancelledError()
        return last

    async def _stretch(self) -> None:
        """Run async handlers in a row, since going back to the thread costs more than a no-op."""
        SyncToAsync.thread_sensitive_context.set(self._sensitive)
        loop, turns = asyncio.get_running_loop(), count(1)
        while (execution := self._current) and execution.handler.is_async:
            await asyncio.Task(executor.run_async(execution), loop=loop, **_EAGER)
            # Tidying connections and telling observers may block, and so belong to the thread.
            if self._inbox.used or execution.error or execution.signal.aborted:
                return
            execution.end()
            # Handlers that never wait must not keep the loop to themselves.
            if next(turns) % 32 == 0:
                self._current = None
                await asyncio.sleep(0)
            self._current = self._source.take(False)
