"""Interrupts an isolated job's handler by raising `Aborted` in it, at most once per process."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from django.db import Error
from django.db.backends.signals import connection_created

from .... import compat
from ....common import threads
from ....store import vendors
from ...context import AbortSignal

#: The signal that interrupts the handler. Few programs use it, and by default it is ignored.
SIGNAL = signal.SIGURG
#: Seconds between tries to interrupt the handler. An async handler is cancelled first, and is
#: interrupted by the signal only if it is still running after this long.
_AGAIN = 0.2
#: During this many tries to interrupt, we cancel a running query but do not raise an exception in
#: the middle of it, since that could leave its connection unusable.
_GENTLE_TRIES = 5


class Interrupts:
    def __init__(self) -> None:
        self._connections: WeakSet[Any] = WeakSet()
        #: Held while cancelling queries, so a late cancel cannot hit the handler's cleanup queries.
        self._cancelling = threading.Lock()
        #: Set once an abort has cancelled the running queries for the first time. Queries that the
        #: handler makes while it cleans up wait for this, so that they are not cancelled too.
        self._cancelled_once = threading.Event()
        self._main = threading.current_thread()
        #: The handler's abort signal, while the main thread is inside the handler.
        self.inside: AbortSignal | None = None
        #: The event loop, while an async handler runs on it.
        self.loop: asyncio.AbstractEventLoop | None = None
        #: Whether to raise `SystemExit` instead of `Aborted`, so that Celery sees no failure.
        self.exits = False
        self._wanted = self._delivered = self._in_statement = False
        self._tries = 0
        signal.signal(SIGNAL, self._on_signal)
        connection_created.connect(self._adopt, weak=False)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.inside, self._cancelling = None, threading.Lock()

    def _adopt(self, connection: Any, **others: object) -> None:
        if vendor := vendors.if_supported(connection):
            vendor.prepare_to_cancel(connection)
        if connection not in self._connections:
            self._connections.add(connection)
            compat.wrap_statements(connection, self._execute)

    def request(self) -> None:
        if threading.current_thread() is self._main:
            # The abort comes from the handler's own thread: one of its writes found that the job is
            # no longer ours. That write is about to raise, so no interrupt is needed.
            self._wanted = self._delivered = True
            self._cancelled_once.set()
        elif not self._wanted:
            self._wanted = True
            if not self.loop:
                os.kill(os.getpid(), SIGNAL)
            threads.run_once("interrupt", self._insist)

    def cancel(self, task: "asyncio.Task[Any]") -> None:
        """Cancel the task only once, though both this process and the replica report a timeout."""
        if not self._delivered:
            self._delivered = True
            task.cancel()

    def _insist(self) -> None:
        """Keep cancelling queries and sending `SIGNAL` until the handler has been interrupted.

        Once is not enough, since the handler may start a query just after we have cancelled.
        """
        while True:
            with self._cancelling:
                if self._tries and (self._delivered or not self.inside):
                    return
                self.cancel_queries()
            self._cancelled_once.set()
            time.sleep(_AGAIN)
            self._tries += 1
            os.kill(os.getpid(), SIGNAL)

    def cancel_queries(self) -> None:
        for connection in list(self._connections):
            if compat.driver(connection) and (vendor := vendors.if_supported(connection)):
                vendor.cancel(connection, 1)

    def end_queries(self) -> None:
        """Cancel all queries before the process is killed, and let no other start."""
        self._cancelling.acquire(timeout=0.1)
        self.cancel_queries()

    def _on_signal(self, *_: object) -> None:
        between_tasks = self.loop and not asyncio.current_task(self.loop)
        if not between_tasks and (not self._in_statement or self._tries > _GENTLE_TRIES):
            self._raise_if_wanted()

    def _raise_if_wanted(self) -> None:
        if self._wanted and self.inside and not self._delivered:
            self._delivered = True
            if self.exits:
                raise SystemExit(f"the run was aborted: {self.inside.reason}")
            self.inside.raise_if_aborted()

    def _execute(self, execute: Callable[..., Any], *statement: Any) -> Any:
        if self.inside and (self._wanted or self._delivered):
            self._cancelled_once.wait()
        if threading.current_thread() is not self._main:
            with self._cancelling:
                pass
            return execute(*statement)
        self._in_statement = True
        try:
            with self._cancelling:
                self._raise_if_wanted()
            result = execute(*statement)
        except Error:
            self._raise_if_wanted()
            raise
        finally:
            self._in_statement = False
        self._raise_if_wanted()  # Check again: MySQL's SLEEP() raises nothing when cancelled.
        return result
