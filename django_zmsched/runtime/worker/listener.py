"""Wakes a worker when PostgreSQL announces a job. Polling would find the job too, but later."""

import math
import time
from collections.abc import Callable
from typing import Any

from ... import compat
from ...common.logs import logger
from ...store import db, wakeups
from ...store.vendors import postgres_calls
from ...store.vendors.state import state_of

#: While notifications come less than `_BUSY` seconds apart on average, we sleep `_LONGEST_REST`
#: seconds after each, so that one claim picks up several jobs.
_LONGEST_REST, _BUSY = 0.02, 0.015


class Listener:
    def __init__(self, lease: float, announce: Callable[[bool], object]) -> None:
        self._lease, self._announce = lease, announce
        self._listening_on: object = None
        self._renew_at = -math.inf
        self._behind_pooler = False
        self._heard: set[bool] = set()
        self._rest = wakeups.QUIET
        #: Measures how often notifications come. Each one moves this time `_BUSY` seconds later, so
        #: it runs ahead of the clock only while they come less than `_BUSY` seconds apart.
        self._busy_until = -math.inf

    def poll(self) -> float:
        connection: Any = db.connection()
        if self._behind_pooler:
            return math.inf
        connection.ensure_connection()
        if state_of(connection).behind_pooler:
            # Do not LISTEN through a pooler: it would stay on a connection shared with others.
            logger.info(
                "The database is behind a pooler, so new jobs are found by polling. "
                "To hear of them at once, set ZMSCHED['LISTEN'] to an alias that connects directly."
            )
            self._behind_pooler = True
            connection.close()
            return math.inf
        # LISTEN is repeated now and then, which shows whether the connection still works.
        if compat.driver(connection) is not self._listening_on or time.monotonic() > self._renew_at:
            db.execute(f"LISTEN {wakeups.CHANNEL}")
            self._listening_on = compat.driver(connection)
            self._renew_at = time.monotonic() + self._lease / 2
            self._announce(False)  # A job may have come while nobody listened.
        # After a notification, senders send no more for `QUIET` seconds. Wait that out and wake the
        # worker again, for the jobs enqueued meanwhile.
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
