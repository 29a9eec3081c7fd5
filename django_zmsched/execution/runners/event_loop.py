"""Runs async handlers on the process's one event loop.

A handler holds no thread until it needs one, for `sync_to_async` or for a connection. It then
borrows one, with its open connections, until it ends. So the ORM calls of different handlers run
side by side, and none of them has to reconnect.
"""

import asyncio
import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from ... import clock as clocks
from ... import compat
from ...clock import Clock
from ...common import threads
from ...common.logs import logger
from ...declare.handlers import Handler
from ..calls import call_async
from .resources import Resources
from .slot_threads import SlotThread

if TYPE_CHECKING:
    from .slots import Slot

#: From Python 3.12, start tasks eagerly, which saves two iterations of the event loop for each.
_EAGER: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}


class SharedLoop:
    #: One loop per process id, since a forked process has none of its parent's threads.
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
            # A task that a handler left running may raise these and stop the loop, so restart it.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    def blocked_for(self) -> float:
        """Ping the loop, and return the seconds for which it has left a ping unanswered."""
        if (pinged_at := self._pinged_at) is None:
            pinged_at = self._pinged_at = time.monotonic()
            self.loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return time.monotonic() - pinged_at


class EventLoopRunner:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        #: The contextvars that handlers start with. It is built lazily, on the event loop's thread.
        self._clean: contextvars.Context | None = None

    def run(self, slots: Sequence["Slot"]) -> None:
        """Start these worker slots' handlers in one go, since each wake-up of the loop is slow."""
        SharedLoop.get().loop.call_soon_threadsafe(self._start, slots)

    def _start(self, slots: Sequence["Slot"]) -> None:
        if self._clean is None:
            self._clean = contextvars.Context()
            self._clean.run(self._furnish)
        loop = asyncio.get_running_loop()
        for slot in slots:
            stay, context = _Stay(slot), self._clean.copy()
            _tasks.add(task := asyncio.Task(stay.run(), loop=loop, context=context, **_EAGER))
            task.add_done_callback(stay.end, context=context)

    def _furnish(self) -> None:
        clocks.given.set(self._clock)
        compat.SyncCalls(_ThroughStay()).adopt_task()
        # A handler's queries run on the connections of the thread that it borrows. Give it proxies
        # to those, so that anything it sets on a connection applies to its queries.
        for alias in connections:
            connections[alias] = compat.stand_in(partial(_connection, alias))
        for alias in caches:
            caches[alias] = compat.stand_in(partial(_cache, alias))


#: This keeps running tasks alive, since the event loop has only weak references to them.
_tasks: set["asyncio.Task[None]"] = set()
_stay: "contextvars.ContextVar[_Stay]" = contextvars.ContextVar("zmsched_stay")


class _Stay:
    """Runs one worker slot's async handlers on the event loop, until the slot needs a thread."""

    _lock = threading.RLock()

    def __init__(self, slot: "Slot") -> None:
        #: This becomes None once the slot has left the event loop. A task that a handler left
        #: running may still use this object after that.
        self._slot: Slot | None = slot

    async def run(self) -> None:
        """Run the slot's async handlers one after another, without leaving the event loop.

        Going back to a thread between handlers would be slow.
        """
        slot, loop = self._slot, asyncio.get_running_loop()
        assert slot is not None
        _stay.set(self)
        for turn in count(1):
            execution = slot.current
            assert execution is not None
            slot.called += execution.job_count
            await asyncio.Task(call_async(execution), loop=loop, **_EAGER)
            # Cleaning up a borrowed thread's connections and reporting a failure can both block. If
            # either is needed, return, so that the slot continues in a thread.
            if slot.thread or execution.error is not None or execution.signal.aborted:
                return
            if execution.handler.takes_items:  # Any of them may have failed.
                return
            slot.see_through(None)
            # Yield now and then, or handlers that never await would starve the loop's other tasks.
            if turn % 32 == 0:
                await asyncio.sleep(0)
            if not slot.take() or slot.needs_thread():
                return

    def end(self, task: "asyncio.Task[None]") -> None:
        _tasks.discard(task)
        with self._lock:
            slot, self._slot = self._slot, None
        assert slot is not None
        # Our task ends cancelled if a handler has cancelled every task on the loop.
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error and not task.cancelled():
            logger.error("A slot failed on the event loop", exc_info=error)
        if error and (last := slot.current) and last.began and not last.ended:
            last.error, last.ended = error, time.monotonic()
        slot.go_on()

    def _thread(self) -> SlotThread | None:
        with self._lock:
            if (slot := self._slot) and slot.thread is None:
                thread = slot.borrow_thread()
                thread.submit(thread.resources.make_usable)
            return slot.thread if slot else None

    def resources(self) -> Resources | None:
        thread = self._thread()
        return thread.resources if thread else None

    def submit(self, call: Callable[[], None]) -> None:
        with self._lock:
            if thread := self._thread():
                thread.submit(call)
                return
        threads.run_once("leftover", call)


def _connection(alias: str) -> Any:
    if (stay := _stay.get(None)) is None:  # The proxy is used outside any handler.
        return connections[alias]
    if (resources := stay.resources()) and alias in resources.sessions:
        return resources.sessions[alias].connection
    return connections.create_connection(alias)


def _cache(alias: str) -> Any:
    if (stay := _stay.get(None)) is None:
        return caches[alias]
    if (resources := stay.resources()) and alias in resources.caches:
        return resources.caches[alias]
    return caches.create_connection(alias)


class _ThroughStay(Executor):
    """Runs an async handler's `sync_to_async` calls in the one thread borrowed for that handler."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        _stay.get().submit(call)
        return future


def require_real_threads(handlers: Mapping[str, Handler | None]) -> None:
    """Refuse async handlers if gevent or eventlet has patched threads.

    Our event loop would then share a real thread with all other code, and Django rejects sync
    queries in a thread that has a running event loop.
    """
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
