"""Keeps our signal handlers and standard input away from the processes that handlers start."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

#: These are the signal handlers that ours have replaced. A forked child gets them back.
_before_ours: dict[signal.Signals, Any] = {}
_forking = threading.local()


def _hold_signals() -> None:
    """Block signals during a fork, so that none reaches our handler in the new child."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_before_ours))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    """Restore the original signal handlers in a forked child, or it would ignore `terminate()`."""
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
    """Return a private copy of stdin, and put /dev/null in its place.

    Otherwise a handler's subprocess could block on stdin, or read commands from our parent process.
    """
    taken = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return taken
