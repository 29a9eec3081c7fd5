"""Runs async handlers on the process's one event loop.

Meanwhile the slot's thread serves the handler's `sync_to_async` calls. So async ORM calls run side
by side, and none of them reconnects.
"""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from ... import compat
from ...common import threads
from ...declare.handlers import Handler
from ..calls import call_async

if TYPE_CHECKING:
    from .slots import Slot

#: A task that starts at once saves two turns of the event loop.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}


class SharedLoop:
    #: By pid, since a forked child has none of its parent's threads.
    _instances: dict[int, "SharedLoop"] = {}
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._pinged_at: float | None = None
        threads.keep_running("async", self._run)

    @classmethod
    def get(cls) -> "SharedLoop":
        with cls._lock:
            if os.getpid() not in cls._instances:
                cls._instances[os.getpid()] = cls()
            return cls._instances[os.getpid()]

    def _run(self) -> None:
        while True:
            # A task that a handler left behind may raise these, and they stop a loop.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def blocked_for(self) -> float:
        """How long the last call of this has gone without the loop taking a turn."""
        if (pinged_at := self._pinged_at) is None:
            pinged_at = self._pinged_at = time.monotonic()
            self.loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return time.monotonic() - pinged_at


class _SyncCalls(Executor):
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


class EventLoopRunner:
    def __init__(self) -> None:
        self._calls = _SyncCalls()
        self._routing = compat.SyncCalls(self._calls)

    def run(self, slot: "Slot") -> None:
        self._calls.used = False
        running = asyncio.run_coroutine_threadsafe(self._run_in_a_row(slot), SharedLoop.get().loop)
        self._calls.serve_until(running)
        if not running.cancelled():
            running.result()
        elif (last := slot.current) and last.began:  # A handler has cancelled every task.
            last.error = last.error or asyncio.CancelledError()
            last.ended = last.ended or time.monotonic()

    async def _run_in_a_row(self, slot: "Slot") -> None:
        """Going back to the thread after each handler would cost more than a no-op does."""
        self._routing.adopt_task()
        slot.resources.lend_to_task()
        loop, execution = asyncio.get_running_loop(), slot.current
        for turn in count(1):
            assert execution is not None
            slot.called += 1
            await asyncio.Task(call_async(execution), loop=loop, **_EAGER)
            # Tidying connections and telling observers may block, and so belong to the thread.
            if self._calls.used or execution.error is not None or execution.signal.aborted:
                return
            if slot.resources.need_their_thread():
                return
            slot.finish()
            # Handlers that never wait must not keep the loop to themselves.
            if turn % 32 == 0:
                await asyncio.sleep(0)
            execution = slot.take(wait=False)
            if not execution or not execution.handler.is_async or execution.records_start:
                return


def require_real_threads(handlers: Mapping[str, Handler | None]) -> None:
    """An event loop seems to run in every green thread, and Django then refuses to query."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    patched = (gevent and gevent.is_module_patched("threading")) or (
        eventlet and eventlet.is_monkey_patched("thread")
    )
    if patched and (names := [name for name, each in handlers.items() if each and each.is_async]):
        raise ImproperlyConfigured(
            f"{', '.join(names)}: an async handler cannot run in a process that gevent or eventlet "
            "has patched, since it would stop every other query; patch only the web server's "
            "processes, or make the handler a plain def"
        )
