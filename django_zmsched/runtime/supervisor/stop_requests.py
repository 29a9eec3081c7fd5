import math
import signal
import threading
import time
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue

from ...common import pipes, processes, threads
from .init import HURRY


class StopRequests:
    """Requests to shut down: `stop` waits for running handlers, and `hurry` does not."""

    def __init__(self, max_seconds: float | None = None) -> None:
        """After `max_seconds`, a stop counts as requested."""
        self._asked = self.hurry = self._signalled = False
        self._deadline = time.monotonic() + (max_seconds or math.inf)
        # Wake the main thread with a SimpleQueue: unlike an Event, it is safe in a signal handler.
        self._wake: SimpleQueue[None] = SimpleQueue()

    @property
    def stop(self) -> bool:
        return self._asked or self.is_out_of_time

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def wait(self, seconds: float) -> None:
        """Sleep for `seconds`, but wake for a request, and when the time runs out."""
        left = self._deadline - time.monotonic()
        with suppress(Empty):
            self._wake.get(timeout=left if 0 < left < seconds else seconds)

    def wake(self) -> None:
        self._wake.put(None)

    def from_signals(self) -> AbstractContextManager[None]:
        main = threading.current_thread() is threading.main_thread()
        return processes.handling([signal.SIGINT, signal.SIGTERM] if main else [], self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self._asked, self.hurry, self._signalled = True, self.hurry or self._signalled, True
        self.wake()

    def from_parent(self, pipe: int) -> None:
        """Read our parent's stop requests from a pipe. If it dies, the pipe closes and we stop.

        Unlike a signal, a pipe works on Windows, and is never mistaken for a second SIGTERM.
        """

        def listen() -> None:
            for requests in pipes.chunks(pipe):
                self._asked, self.hurry = True, self.hurry or HURRY in requests
                self.wake()
            self._asked = True
            self.wake()

        threads.keep_running("stop-requests", listen)
