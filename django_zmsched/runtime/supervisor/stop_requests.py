"""Tells a process's main thread when to stop, and when to stop waiting."""

import os
import signal
import threading
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue

from ...common import processes, threads


class StopRequests:
    """Holds what was requested: `stop` is a graceful end, and `hurry` one without the wait."""

    def __init__(self) -> None:
        self.stop = self.hurry = False
        self._signalled = False
        # A SimpleQueue is the one way to wake a thread that is safe in a signal handler.
        self._wake: SimpleQueue[None] = SimpleQueue()

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._wake.get(timeout=seconds)

    def wake(self) -> None:
        self._wake.put(None)

    def from_signals(self) -> AbstractContextManager[None]:
        main = threading.current_thread() is threading.main_thread()
        return processes.handling([signal.SIGINT, signal.SIGTERM] if main else [], self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.stop, self.hurry, self._signalled = True, self.hurry or self._signalled, True
        self.wake()

    def from_supervisor(self) -> None:
        """Listen for the supervisor's requests on a pipe, whose end also reveals its death.

        Unlike a signal, a pipe works on Windows, and is never mistaken for a second SIGTERM.
        """
        pipe = processes.take_stdin()

        def listen() -> None:
            while True:
                request = os.read(pipe, 1)
                self.stop, self.hurry = True, self.hurry or request == HURRY
                self.wake()
                if not request:
                    return

        threads.keep_running("stop-requests", listen)


STOP, HURRY = b"s", b"h"
