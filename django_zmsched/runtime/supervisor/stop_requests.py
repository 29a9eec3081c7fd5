import os
import signal
import threading
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue

from ...common import processes, threads


class StopRequests:
    """Requests to shut down: `stop` waits for running handlers, and `hurry` does not."""

    def __init__(self) -> None:
        self.stop = self.hurry = False
        self._signalled = False
        # Wake the main thread with a SimpleQueue: unlike an Event, it is safe in a signal handler.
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
        """Read the supervisor's stop requests from a pipe. If it dies, the pipe closes and we stop.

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
