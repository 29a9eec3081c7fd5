"""Sets up our threads' database connections, and breaks off statements that get no answer."""

import math
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import connections

from .. import compat
from ..common import threads
from ..common.watchdog import Alarm
from . import db, vendors
from .vendors.state import Role, state_of

_CANCEL_SECONDS = 0.5


def patience(lease: float) -> float:
    """Return how many seconds to wait for a database server that does not answer.

    It is short enough to leave time to reconnect before the replica's lease expires.
    """
    return max(1.0, lease / 3)


def install(role: Role, lease: float, alias: str | None = None) -> Any:
    """Replace this thread's connection to our database with one that uses `alias`'s settings."""
    connection = connections[db.alias()] = configured(role, lease, alias)
    return connection


@contextmanager
def brief(lease: float) -> Iterator[None]:
    """Give this thread a fresh connection with short timeouts, until the block ends."""
    threads_own = connections[db.alias()]
    connection = install("loop", lease)
    try:
        with guarded(connection):
            yield
    finally:
        compat.discard(connection)
        connections[db.alias()] = threads_own


def configured(role: Role, lease: float, alias: str | None = None) -> Any:
    connection = compat.new_connection(alias or db.alias())
    state = state_of(connection)
    state.role, state.lease = role, lease
    if role != "job":
        # Bypass Django's connection pool. Heartbeats and schedules must not wait for a free
        # connection, and a connection that has run LISTEN must not be reused by others.
        connection.settings_dict["OPTIONS"].pop("pool", None)
    if role == "loop":
        compat.hide_from_tracers(connection)
    vendors.of(connection).configure(
        connection, for_loop=role == "loop", patience=math.ceil(patience(lease))
    )
    return connection


@contextmanager
def guarded(connection: Any) -> Iterator[None]:
    """Within the block, break off any statement that the server leaves unanswered for too long."""
    vendor = vendors.of(connection)
    if not vendor.needs_watchdog:
        yield
        return
    cuts: list[Alarm] = []

    def give_up() -> None:
        # Ask the server to cancel the statement before we close the socket. A server process that
        # is waiting for a lock would not notice the closed socket, so each of our retries would
        # leave one more of them waiting.
        cuts.append(Alarm(_CANCEL_SECONDS, lambda: _cut(connection)))
        threads.run_once("cancel", vendor.cancel, connection, _CANCEL_SECONDS)

    alarm = Alarm(patience(state_of(connection).lease), give_up)

    def each_statement(execute: Callable[..., Any], *args: Any) -> Any:
        alarm.restart()
        return execute(*args)

    try:
        with connection.execute_wrapper(each_statement):
            yield
    finally:
        alarm.cancel()
        for cut in cuts:
            cut.cancel()


def _cut(connection: Any) -> None:
    with suppress(Exception):  # The connection may be closed already, or not yet open.
        borrowed = socket.socket(fileno=compat.driver(connection).fileno())
        try:
            borrowed.shutdown(socket.SHUT_RDWR)
        finally:
            borrowed.detach()
