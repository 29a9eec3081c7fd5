"""Pauses between our SQLite transactions, so that other processes get the write lock too."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Turnstile:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: How many seconds we still have to pause: half the time that we have held the write lock.
        self._owed = 0.0
        self._left_at = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            self._owed = max(0.0, self._owed - (time.monotonic() - self._left_at))
            if self._owed > 0.02:
                # A connection that waits for SQLite's lock retries at least every 100 ms, so a
                # pause of 110 ms is long enough for it to get the lock.
                time.sleep(min(self._owed, 0.11))
                self._owed = 0
            self._entered_at = time.monotonic()
            try:
                yield
            finally:
                self._left_at = time.monotonic()
                self._owed += (self._left_at - self._entered_at) / 2
