"""The connections of our threads: a private one for each loop, and Django's own for handlers."""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from django.db import Error, InterfaceError, InternalError, OperationalError, connections
from django.db.transaction import TransactionManagementError

from .. import compat
from ..common.watchdog import Alarm
from . import db, vendors

Role = Literal["loop", "job", "schedule"]


def patience(lease: float) -> float:
    """How long a silent server is waited for: there is still time to reconnect within a lease."""
    return max(1.0, lease / 3)


def install(role: Role, lease: float) -> Any:
    """Give this thread its connection to the write alias."""
    connection = compat.new_connection(db.alias())
    connection.zmsched_role, connection.zmsched_lease = role, lease
    if role != "job":
        # No heartbeat or schedule may wait for a pool slot, and no LISTEN may reach a borrower.
        connection.settings_dict["OPTIONS"].pop("pool", None)
    vendors.of(connection).configure(
        connection, for_loop=role == "loop", patience=math.ceil(patience(lease))
    )
    connections[db.alias()] = connection
    return connection


@contextmanager
def guarded(connection: Any) -> Iterator[None]:
    """Break off a statement of ours to which the server gives no answer."""
    if not vendors.of(connection).needs_watchdog:
        yield
        return
    alarm = Alarm(patience(connection.zmsched_lease), lambda: _cut(connection))

    def each_statement(execute: Callable[..., Any], *args: Any) -> Any:
        alarm.restart()
        return execute(*args)

    try:
        with connection.execute_wrapper(each_statement):
            yield
    finally:
        alarm.cancel()


def _cut(connection: Any) -> None:
    with suppress(Exception):  # The connection may be closed already, or not yet open.
        borrowed = socket.socket(fileno=connection.connection.fileno())
        try:
            borrowed.shutdown(socket.SHUT_RDWR)
        finally:
            borrowed.detach()


class HandlerConnections:
    """Keeps a slot's connections open from one handler to the next, and usable."""

    #: A connection that has been idle this long is tested before a handler gets it.
    TRUSTED_SECONDS = 1.0

    def __init__(self, role: Role, lease: float) -> None:
        self._own = install(role, lease)
        self._all: list[Any] = list(connections.all())
        self._tested_at = 0.0

    def before_handler(self) -> None:
        now = time.monotonic()
        if now - self._tested_at > self.TRUSTED_SECONDS:
            for connection in self._all:
                if connection.connection is not None and not self._usable(connection, now):
                    compat.discard(connection)
            self._tested_at = now

    def _usable(self, connection: Any, now: float) -> bool:
        if compat.is_past_max_age(connection, now):
            return False
        if connection is not self._own:
            return bool(connection.is_usable())
        with guarded(connection):
            return bool(connection.is_usable())

    def after_handler(self, error: BaseException | None) -> BaseException | None:
        """Returns the handler's error, or one of ours if what it wrote has to be rolled back."""
        for connection in self._all:
            if connection.connection is None and not connection.in_atomic_block:
                continue
            compat.forget_queries(connection)
            # A project's other databases may be of any kind.
            vendor = vendors.SUPPORTED.get(connection.vendor)
            closed = connection.connection is None or (vendor and vendor.is_closed(connection))
            if connection.in_atomic_block or (
                not closed
                and (vendor.in_transaction(connection) if vendor else not connection.autocommit)
            ):
                compat.discard(connection)
                error = error or TransactionManagementError(
                    f"the handler left a transaction open on {connection.alias!r}; "
                    "it was rolled back"
                )
            # After a failover the old server still answers, so an error is reason enough.
            elif (
                closed
                or compat.had_errors(connection)
                or isinstance(error, OperationalError | InternalError | InterfaceError)
                or connection.autocommit != connection.settings_dict["AUTOCOMMIT"]
            ):
                compat.discard(connection)
            elif connection.settings_dict["OPTIONS"].get("pool"):
                connection.close()  # There may be fewer connections in the pool than slots.
            elif vendor:
                try:
                    vendor.allow_idling(connection)
                except Error:
                    compat.discard(connection)
        return error

    def close(self) -> None:
        for connection in self._all:
            compat.discard(connection)
