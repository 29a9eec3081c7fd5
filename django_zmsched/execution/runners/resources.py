"""What a slot keeps open from one handler to the next: its database and cache connections."""

import math
import time
from contextlib import suppress
from typing import Any

from django.core.cache import caches
from django.db import Error, InterfaceError, InternalError, OperationalError, connections
from django.db.transaction import TransactionManagementError

from ... import compat
from ...common.logs import logger
from ...store import faults
from ...store.connections import Role, install
from ...store.sessions import Session
from .. import errors


class Resources:
    #: Until when connections to the write alias count as scarce, for every slot of the process.
    _scarce_until = -math.inf

    def __init__(self, role: Role, lease: float) -> None:
        """Call it in the slot's thread, and in the context that each handler gets a copy of."""
        self._lease = lease
        own = install(role, lease)
        self._sessions = [Session(each, is_ours=each is own) for each in connections.all()]
        self._own = next(each for each in self._sessions if each.connection is own)
        # Django keeps these by context, so each handler would otherwise open its own.
        self._caches: dict[str, Any] = {}
        for alias in caches:
            with suppress(Exception):  # A handler that uses it will get the error.
                self._caches[alias] = caches[alias]

    def before_handler(self, *, needs_database: bool) -> bool:
        """False if the database has no connection for a handler that needs one, or likely does."""
        for session in self._sessions:
            session.make_usable()
        if not (needs_database or self._is_scarce()):
            return True
        try:
            self._own.connection.ensure_connection()
        except Error as error:
            if needs_database:
                if not self._is_scarce():
                    why = faults.summary(error)
                    logger.warning("Handlers are waiting for a database connection: %s", why)
                Resources._scarce_until = time.monotonic() + self._lease
            self._own.refused_at = None
            return False
        return True

    def _is_scarce(self) -> bool:
        return time.monotonic() < Resources._scarce_until

    def after_handler(self, error: BaseException | None) -> BaseException | None:
        """Returns the handler's error, or one of ours if what it wrote has to be rolled back."""
        suspect = error is not None and any(
            isinstance(each, OperationalError | InternalError | InterfaceError)
            for each in errors.members(error)
        )
        for session in self._sessions:
            if session.restore(suspect=suspect):
                error = error or TransactionManagementError(
                    f"the handler left a transaction open on {session.connection.alias!r}; "
                    "it was rolled back"
                )
        if self._own.refused_at:  # So that the next handlers are not entered only to fail alike.
            Resources._scarce_until, self._own.refused_at = self._own.refused_at + self._lease, None
        return error

    def lend_to_task(self) -> None:
        """What an async handler or its middleware sets on `connection` must hold for queries."""
        for session in self._sessions:
            connections[session.connection.alias] = session.connection
        for alias, cache in self._caches.items():
            caches[alias] = cache

    def need_their_thread(self) -> bool:
        """Whether the next handler must not follow without `after_handler` and `before_handler`."""
        return any(session.touched for session in self._sessions) or self._is_scarce()

    def close(self) -> None:
        for session in self._sessions:
            compat.discard(session.connection)
        for cache in self._caches.values():
            with suppress(Exception):
                cache.close()
