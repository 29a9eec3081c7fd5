"""Ends the process, although Python would wait for the threads that handlers have started."""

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

    # Python joins threads and then runs this hook first, so the event shows that all have ended.
    atexit.register((threads_joined := threading.Event()).set)

    def watch() -> None:
        time.sleep(seconds)
        if not threads_joined.is_set() or multiprocessing.active_children():
            logger.warning("Exiting without waiting for a thread or process that a handler started")
            at_once(code)

    threads.keep_running("exit", watch)
