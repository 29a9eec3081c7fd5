"""Wakes a worker when PostgreSQL says that a job has come. It is never needed, only quicker."""

import math
import time
from collections.abc import Callable
from typing import Any

from ... import compat
from ...common.logs import logger
from ...store import db, wakeups
from ...store.vendors import postgres_calls
from ...store.vendors.state import state_of

#: While notifications keep coming, the rest after each grows to this, and a claim takes several
#: jobs. They keep coming if they are no further apart, on average, than `_BUSY`.
_LONGEST_REST, _BUSY = 0.02, 0.015


class Listener:
    def __init__(self, lease: float, announce: Callable[[bool], object]) -> None:
        self._lease, self._announce = lease, announce
        self._listening_on: object = None
        self._renew_at = -math.inf
        self._behind_pooler = False
        self._heard: set[bool] = set()
        self._rest = wakeups.QUIET
        #: How far the time of recent notifications, at `_BUSY` seconds each, reaches.
        self._busy_until = -math.inf

    def poll(self) -> float:
        connection: Any = db.connection()
        if self._behind_pooler:
            return math.inf
        connection.ensure_connection()
        if state_of(connection).behind_pooler:
            # A LISTEN would stay on a server connection that other clients share.
            logger.info(
                "The database is behind a pooler, so new jobs are found by polling. "
                "To hear of them at once, set ZMSCHED['LISTEN'] to an alias that connects directly."
            )
            self._behind_pooler = True
            connection.close()
            return math.inf
        # Repeated, which also shows whether the connection is still there.
        if compat.driver(connection) is not self._listening_on or time.monotonic() > self._renew_at:
            db.execute(f"LISTEN {wakeups.CHANNEL}")
            self._listening_on = compat.driver(connection)
            self._renew_at = time.monotonic() + self._lease / 2
            self._announce(False)  # Something may have come while nobody listened.
        # A sender says nothing of what follows within `QUIET`, so each notification counts twice.
        if earlier := self._heard:
            time.sleep(self._rest)
        payloads = postgres_calls.notifications(connection, 0 if earlier else 0.5)
        self._heard = wakeups.read(payloads)
        if kinds := earlier | self._heard:
            self._announce(all(kinds))
            self._pace(len(payloads))
        return 0

    def _pace(self, notifications: int) -> None:
        now = time.monotonic()
        ahead = min(max(0, self._busy_until - now) + notifications * _BUSY, 20 * _BUSY)
        self._busy_until = now + ahead
        self._rest = _LONGEST_REST if ahead > 10 * _BUSY else wakeups.QUIET
