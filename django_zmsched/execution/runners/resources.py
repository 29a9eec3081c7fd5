"""What a slot's thread keeps from one handler to the next: its database and cache connections."""

import math
import time
from contextlib import suppress
from typing import Any

from django.core.cache import caches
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
    #: Until this monotonic time, every slot of the process treats database connections as scarce.
    _scarce_until = -math.inf

    def __init__(self, role: Role, lease: float) -> None:
        self._lease = lease
        self._own = Session(configured(role, lease), is_ours=True)
        self.sessions = {
            alias: self._own
            if alias == db.alias()
            else Session(connections.create_connection(alias), is_ours=False)
            for alias in connections
        }
        # Django keeps caches by context, so each handler would otherwise connect to them anew.
        self.caches: dict[str, Any] = {}
        for alias in caches:
            # If a cache is broken, the handler that uses it gets the error.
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
        """Connect if the handler needs that, or if connections are scarce. False if that fails."""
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
        """Restore the connections. Returns the handler's error, or ours for an open transaction."""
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
        # The handler was refused a connection, so the next ones must get one before their call.
        if self._own.refused_at:
            Resources._scarce_until, self._own.refused_at = self._own.refused_at + self._lease, None
        return error

    def close(self) -> None:
        for session in self.sessions.values():
            compat.discard(session.connection)
        for cache in self.caches.values():
            with suppress(Exception):
                cache.close()
