"""Wakes a worker when PostgreSQL says that a job has come. It is never needed, only quicker."""

import math
import selectors
import time
from collections.abc import Callable
from typing import Any

from ...common.logs import logger
from ...store import db, wakeups


class Listener:
    def __init__(self, lease: float, announce: Callable[[], object]) -> None:
        self._lease, self._announce = lease, announce
        self._listening_on: object = None
        self._renew_at = -math.inf
        self._behind_pooler = False

    def poll(self) -> float:
        connection: Any = db.connection()
        if self._behind_pooler:
            return math.inf
        if connection.connection is None and _is_behind_pooler(connection):
            # A LISTEN would stay on a server connection that other clients share.
            logger.info(
                "The database is behind a pooler, so new jobs are found by polling. "
                "To hear of them at once, set ZMSCHED['LISTEN'] to an alias that connects directly."
            )
            self._behind_pooler = True
            connection.close()
            return math.inf
        # Repeated, which also shows whether the connection is still there.
        if connection.connection is not self._listening_on or time.monotonic() > self._renew_at:
            db.execute(f"LISTEN {wakeups.CHANNEL}")
            self._listening_on, self._renew_at = (
                connection.connection,
                time.monotonic() + self._lease / 2,
            )
            self._announce()  # Something may have come while nobody listened.
        with connection.wrap_database_errors, selectors.DefaultSelector() as selector:
            selector.register(connection.connection.fileno(), selectors.EVENT_READ)
            if selector.select(0.5):
                self._announce()
                _discard(connection.connection)
        return 0


def _is_behind_pooler(connection: Any) -> bool:
    """A pooler greets its clients with a process id of its own making."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] != connection.connection.info.backend_pid)


def _discard(connection: Any) -> None:
    if callable(connection.notifies):  # psycopg 3
        list(connection.notifies(timeout=0))
    else:
        connection.poll()
        connection.notifies.clear()
