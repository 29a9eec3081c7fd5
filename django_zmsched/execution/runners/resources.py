"""The database and cache connections that a worker thread keeps from one handler to the next."""

import math
import time
from contextlib import suppress
from typing import Any

from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, InterfaceError, InternalError, OperationalError, connections
from django.db.transaction import TransactionManagementError

from ... import compat
from ...common.logs import logger
from ...store import db, faults
from ...store.connections import configured
from ...store.sessions import Session
from ...store.vendors.state import Role
from .. import errors
from ..base import Execution


class Resources:
    #: A thread or a child process closes its connections after this long without a handler.
    IDLE_SECONDS = 60.0
    #: After the database refuses a connection, every thread connects before it calls a handler, and
    #: holds the handler back if that fails. This is the monotonic time at which that stops.
    _scarce_until = -math.inf

    def __init__(self, role: Role, lease: float) -> None:
        self._lease = lease
        self._own = Session(configured(role, lease), is_ours=True)
        self.sessions = {db.alias(): self._own}
        for alias in connections.settings.keys() - {db.alias()}:
            # Skip a database whose driver is missing. A handler that uses it will get the error.
            with suppress(ImproperlyConfigured, ImportError):
                self.sessions[alias] = Session(connections.create_connection(alias), is_ours=False)
        # Django keeps cache connections per context, so each handler would otherwise reconnect.
        self.caches: dict[str, Any] = {}
        for alias in caches:
            # Skip a broken cache here. A handler that uses it will get the error itself.
            with suppress(Exception):
                self.caches[alias] = caches.create_connection(alias)

    def install(self) -> None:
        """Make these the connections of this thread and context, which each handler inherits."""
        for alias, session in self.sessions.items():
            connections[alias] = session.connection
        for alias, cache in self.caches.items():
            caches[alias] = cache

    def make_usable(self) -> None:
        for session in self.sessions.values():
            session.make_usable()

    def prepare(self, execution: Execution) -> bool:
        """Get ready for a handler, and record its start. Returns whether it may be called."""
        if not self.before_handler(needs_database=execution.atomic or execution.records_start):
            execution.lacks_connection = True
            return False
        return not execution.records_start or execution.record_start()

    def before_handler(self, *, needs_database: bool) -> bool:
        """Connect now if the handler needs the database, or if a connection was recently refused.

        Returns False if we tried to connect and failed.
        """
        self.make_usable()
        if not (needs_database or self.are_scarce()):
            return True
        try:
            self._own.connection.ensure_connection()
        except Error as error:
            if needs_database:
                if not self.are_scarce():
                    why = faults.summary(error)
                    logger.warning("Handlers are waiting for a database connection: %s", why)
                Resources._scarce_until = time.monotonic() + self._lease
            self._own.refused_at = None
            return False
        return True

    @staticmethod
    def are_scarce() -> bool:
        return time.monotonic() < Resources._scarce_until

    def after_handler(self, error: BaseException | None) -> BaseException | None:
        """Reset the connections. Returns `error`, or a new one if a transaction was left open."""
        suspect = error is not None and any(
            isinstance(each, OperationalError | InternalError | InterfaceError)
            for each in errors.members(error)
        )
        for session in self.sessions.values():
            if session.restore(suspect=suspect):
                error = error or TransactionManagementError(
                    f"the handler left a transaction open on {session.connection.alias!r}; "
                    "it was rolled back"
                )
        # If the database refused this handler a connection, then for one lease period every thread
        # connects before it calls a handler.
        if self._own.refused_at:
            Resources._scarce_until, self._own.refused_at = self._own.refused_at + self._lease, None
        return error

    def close(self) -> None:
        for session in self.sessions.values():
            compat.discard(session.connection)
        for cache in self.caches.values():
            with suppress(Exception):
                compat.close_cache(cache)
