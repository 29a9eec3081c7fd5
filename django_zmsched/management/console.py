"""Sends `runscheduler`'s logs to stderr, unless the project has a handler for them."""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..common import tracebacks

_MOST_UNWRITTEN = 1000
#: A thread writes other threads' log lines for at most this many seconds, so that logging cannot
#: delay the heartbeat.
_LONGEST_TURN = 0.05


class _Formatter(logging.Formatter):
    def formatException(self, info: Any) -> str:
        return tracebacks.text_of(info[1]).removesuffix("\n")


class _Handler(logging.Handler):
    """A log handler in which one thread writes the lines of others, so that they need not wait."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr
        self._unwritten: deque[str] = deque()
        #: True while a thread is writing and will look at `_unwritten` again before it stops. Other
        #: threads can then leave their lines there for it to write.
        self._takes_along = False

    def handle(self, record: logging.LogRecord) -> bool:
        self._unwritten.append(f"{self.format(record)}\n")
        if not self._takes_along or len(self._unwritten) > _MOST_UNWRITTEN:
            self.flush()
        return True

    def flush(self) -> None:
        assert self.lock is not None
        with self.lock:
            self._takes_along = True
            try:
                deadline = time.monotonic() + _LONGEST_TURN
                while self._unwritten and time.monotonic() < deadline:
                    self._write()
            finally:
                self._takes_along = False
            self._write()

    def _write(self) -> None:
        if lines := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
            with suppress(OSError, ValueError):  # The stream is closed, or its reader is gone.
                self._stream.write("".join(lines))
                self._stream.flush()


@contextmanager
def logging_here(verbosity: int) -> Iterator[None]:
    logger = logging.getLogger("django_zmsched")
    handler, level = _Handler(), logger.level
    if not logger.hasHandlers():
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level or [logging.WARNING, logging.INFO, logging.DEBUG][min(verbosity, 2)])
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.flush()
