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
    #: Until when connections to the write alias count as scarce, for every slot of the process.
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
        # Django keeps these by context, so each handler would otherwise open its own.
        self.caches: dict[str, Any] = {}
        for alias in caches:
            with suppress(Exception):  # A handler that uses it will get the error.
                self.caches[alias] = caches.create_connection(alias)

    def install(self) -> None:
        """Call it in their thread, and in the context that each handler gets a copy of."""
        for alias, session in self.sessions.items():
            connections[alias] = session.connection
        for alias, cache in self.caches.items():
            caches[alias] = cache

    def make_usable(self) -> None:
        for session in self.sessions.values():
            session.make_usable()

    def prepare(self, execution: Execution) -> bool:
        """False if its handler must not be called."""
        if not self.before_handler(needs_database=execution.atomic or execution.records_start):
            execution.lacks_connection = True
            return False
        return not execution.records_start or execution.record_start()

    def before_handler(self, *, needs_database: bool) -> bool:
        """False if the database has no connection for a handler that needs one, or likely does."""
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
        """Returns the handler's error, or one of ours if what it wrote has to be rolled back."""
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
        if self._own.refused_at:  # So that the next handlers are not entered only to fail alike.
            Resources._scarce_until, self._own.refused_at = self._own.refused_at + self._lease, None
        return error

    def close(self) -> None:
        for session in self.sessions.values():
            compat.discard(session.connection)
        for cache in self.caches.values():
            with suppress(Exception):
                cache.close()
