"""Ends the process without waiting for ever, as Python would, for handlers' leftover threads."""

import atexit
import logging
import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from ...common import threads
from ...common.logs import logger


def at_once(code: int) -> NoReturn:
    """Exit now. Handlers that still run must not go on, since their jobs are back in the queue."""
    for child in multiprocessing.active_children():
        child.kill()
    with suppress(Exception):
        logging.shutdown()
        sys.stdout.flush()
    os._exit(code)


def within(seconds: float, code: int) -> None:
    """Let Python exit normally, with its exit hooks, but force the exit after `seconds`."""

    # At exit, Python waits for all threads and then runs the hook that was registered last. So this
    # event is set as soon as all threads have ended.
    atexit.register((threads_joined := threading.Event()).set)

    def watch() -> None:
        time.sleep(seconds)
        if not threads_joined.is_set() or multiprocessing.active_children():
            logger.warning("Exiting without waiting for a thread or process that a handler started")
            at_once(code)

    threads.keep_running("exit", watch)
