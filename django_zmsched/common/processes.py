"""Signals and standard input, for a process of ours in which handlers may start others."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

#: The handlers that ours have replaced, which a forked child gets back.
_before_ours: dict[signal.Signals, Any] = {}
_forking = threading.local()


def _hold_signals() -> None:
    # Or a child that is terminated in its first instant would take the signal with our handler.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_before_ours))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    """Ours only ask us to stop, so with them `Process.terminate()` would do nothing."""
    while _before_ours:
        signal.signal(*_before_ours.popitem())
    _release_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_handlers
    )


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[..., object]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    _before_ours.update(previous)
    try:
        yield
    finally:
        _before_ours.clear()
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def take_stdin() -> int:
    """Or a handler's subprocess would wait on it for its input, and eat what we are told."""
    taken = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return taken
