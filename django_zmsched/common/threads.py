"""Starts our threads. All are daemons, so that a stuck handler cannot keep the process alive."""

import threading
import time
from collections.abc import Callable

from django.db import connections

from .logs import logger


def keep_running(name: str, body: Callable[..., object], *args: object) -> threading.Thread:
    """Call `body` in a new thread, and call it again after any error, until it returns."""

    def run() -> None:
        pause = 0.05
        while True:
            try:
                body(*args)
            except BaseException:
                logger.exception("The %s thread failed, and is started again", name)
                time.sleep(pause := min(pause * 2, 2))
            else:
                return

    return _start(name, run)


def run_once(name: str, function: Callable[..., object], *args: object) -> threading.Thread:
    """Call `function` in a new thread, and close that thread's database connections afterwards."""

    def run() -> None:
        try:
            function(*args)
        except BaseException:
            logger.exception("The %s thread failed", name)
        finally:
            connections.close_all()

    return _start(name, run)


def _start(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"zmsched-{name}", daemon=True)
    thread.start()
    return thread
