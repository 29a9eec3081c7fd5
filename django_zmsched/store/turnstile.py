"""Leaves gaps between our SQLite transactions. Other writers only poll, and would starve."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Turnstile:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: The seconds of pause that we owe: half as long as our transactions have held the lock.
        self._owed = 0.0
        self._left_at = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            self._owed = max(0.0, self._owed - (time.monotonic() - self._left_at))
            if self._owed > 0.02:
                # A waiting SQLite connection tries again at least every 100 ms.
                time.sleep(min(self._owed, 0.11))
                self._owed = 0
            self._entered_at = time.monotonic()
            try:
                yield
            finally:
                self._left_at = time.monotonic()
                self._owed += (self._left_at - self._entered_at) / 2
