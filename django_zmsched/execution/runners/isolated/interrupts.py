"""In a child: raises `Aborted` in the handler, wherever that is, once in the child's life."""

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

#: Few programs use it, and one that gets it by mistake ignores it.
SIGNAL = signal.SIGURG
#: Seconds from one try to the next. An event loop has this long to cancel the handler itself.
_AGAIN = 0.2
#: For so many tries a query is left to fail, which keeps its connection fit for `finally`.
_GENTLE_TRIES = 5


class Interrupts:
    def __init__(self) -> None:
        self._connections: WeakSet[Any] = WeakSet()
        #: Held while queries are cancelled, so that no late cancel strikes one in `finally`.
        self._cancelling = threading.Lock()
        #: An abort always cancels queries once. Those in `finally` wait until that is over.
        self._cancelled_once = threading.Event()
        self._main = threading.current_thread()
        #: Of the handler, while the main thread is inside it.
        self.inside: AbortSignal | None = None
        #: Of an async handler.
        self.loop: asyncio.AbstractEventLoop | None = None
        #: Whether to raise `SystemExit` instead, which another library takes for no failure.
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
            # Its own marker has failed, and is about to raise.
            self._wanted = self._delivered = True
            self._cancelled_once.set()
        elif not self._wanted:
            self._wanted = True
            if not self.loop:
                os.kill(os.getpid(), SIGNAL)
            threads.run_once("interrupt", self._insist)

    def cancel(self, task: "asyncio.Task[Any]") -> None:
        """The child and its replica both see a timeout, and the second would strike `finally`."""
        if not self._delivered:
            self._delivered = True
            task.cancel()

    def _insist(self) -> None:
        """A cancel does nothing to a query that has not reached the server yet."""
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
        """Before the process is killed. No other starts from then on."""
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
        self._raise_if_wanted()  # MySQL's SLEEP() returns as usual when it is cancelled.
        return result
