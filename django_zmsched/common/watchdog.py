"""Enforces deadlines from one thread, which never uses the database and so cannot hang on it."""

import math
import threading
import time
from collections.abc import Callable

from .. import clock as clocks
from . import threads
from .logs import logger

_lock = threading.RLock()
_alarms: set["Alarm"] = set()
_wake = threading.Event()
_thread: threading.Thread | None = None
_wakes_at = math.inf


class Alarm:
    """Calls `ring` after `seconds`, unless cancelled. `ring` must not block."""

    def __init__(
        self, seconds: float, ring: Callable[[], object], clock: clocks.Clock = clocks.SYSTEM
    ) -> None:
        global _thread
        self._seconds, self._ring, self._clock = seconds, ring, clock
        self.restart()
        with _lock:
            _alarms.add(self)
            if _thread is None or not _thread.is_alive():
                _thread = threads.keep_running("watchdog", _watch)
            elif time.monotonic() + self._left() < _wakes_at:
                _wake.set()

    def restart(self, spent: float = 0) -> None:
        self._deadline = clocks.elapsed(self._clock) + self._seconds - spent

    def cancel(self) -> None:
        """Cancel the alarm. Once this returns, `ring` has finished or will never be called."""
        with _lock:
            _alarms.discard(self)

    def ring_if_due(self) -> None:
        """Call `ring` if the deadline has passed.

        Threads other than the watchdog's call this too. If the whole process was frozen, they may
        resume before the watchdog does, and must not carry on as if there were time left.
        """
        with _lock:
            if self in _alarms and clocks.elapsed(self._clock) >= self._deadline:
                _alarms.discard(self)
                self._ring()

    def _left(self) -> float:
        """Return seconds until the alarm needs checking. A custom clock may jump, so poll it."""
        return self._deadline - time.monotonic() if self._clock is clocks.SYSTEM else 0.005


def _watch() -> None:
    global _thread, _wakes_at
    idle_turns = 0
    while True:
        with _lock:
            _wake.clear()
            for alarm in list(_alarms):
                try:
                    alarm.ring_if_due()
                except BaseException:
                    logger.exception("A deadline could not be enforced")
            idle_turns = 0 if _alarms else idle_turns + 1
            if idle_turns > 10:
                _thread = None
                return
            pause = min([1.0, *(alarm._left() for alarm in _alarms)])
            _wakes_at = time.monotonic() + pause
        _wake.wait(pause)
