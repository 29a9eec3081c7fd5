"""Tells a process's main thread when to stop, and when to stop waiting."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from ...common import threads

#: The handlers that ours have replaced, which a forked child gets back.
_before_ours: dict[signal.Signals, Any] = {}
_forking = threading.local()


def _hold_signals() -> None:
    # Or a child that is terminated in its first instant would take the signal with our handler.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_before_ours))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    """Ours only ask the replica to stop, so with them `Process.terminate()` would do nothing."""
    while _before_ours:
        signal.signal(*_before_ours.popitem())
    _release_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_handlers
    )


class StopRequests:
    """`stop` asks for a graceful end, and `hurry` for one without the wait."""

    def __init__(self) -> None:
        self.stop = self.hurry = False
        self._signalled = False
        # The one way to wake a thread that is safe to use from a signal handler.
        self._wake: SimpleQueue[None] = SimpleQueue()

    def wait(self, seconds: float) -> None:
        with suppress(Empty):
            self._wake.get(timeout=seconds)

    def wake(self) -> None:
        self._wake.put(None)

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if main else []
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        _before_ours.update(previous)
        try:
            yield
        finally:
            _before_ours.clear()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        self.stop, self.hurry, self._signalled = True, self.hurry or self._signalled, True
        self.wake()

    def from_supervisor(self) -> None:
        """By a pipe and not by signals, so that its death is heard, and on Windows too.

        Nor can its request be mistaken for a second SIGTERM, where all processes are sent one.
        """
        # Unbuffered: a daemon thread that holds a buffer's lock aborts the interpreter's exit.
        pipe = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
        # Or a handler's subprocess would wait on that pipe for its input, and eat our requests.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

        def listen() -> None:
            while True:
                request = pipe.read(1)
                self.stop, self.hurry = True, self.hurry or request == HURRY
                self.wake()
                if not request:
                    return

        threads.keep_running("stop-requests", listen)


STOP, HURRY = b"s", b"h"
