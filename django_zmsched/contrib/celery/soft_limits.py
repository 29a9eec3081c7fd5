"""Raises `SoftTimeLimitExceeded` in a task, by the signal that Celery uses."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import SoftTimeLimitExceeded

from ...common.watchdog import Alarm


@contextmanager
def enforced(seconds: float | None) -> Iterator[None]:
    """Enforce a soft time limit. It uses a signal, so it works only in a process's main thread."""
    if not seconds or threading.current_thread() is not threading.main_thread() or os.name == "nt":
        yield
        return
    armed = True

    def interrupt(*_: object) -> None:
        if armed:
            raise SoftTimeLimitExceeded()

    def ring() -> None:
        with ringing:
            if armed:
                signal.pthread_kill(main, signal.SIGUSR1)

    main, ringing = threading.get_ident(), threading.Lock()
    earlier, alarm = signal.signal(signal.SIGUSR1, interrupt), Alarm(seconds, ring)
    try:
        yield
    finally:
        armed = False
        with ringing:  # Take the lock, so that no signal is sent after its handler is removed.
            alarm.cancel()
        signal.signal(signal.SIGUSR1, earlier)
