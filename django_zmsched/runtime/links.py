"""The database connections of our threads: a private one for each loop, Django's own for slots."""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, InterfaceError, InternalError, OperationalError, connections
from django.db.transaction import TransactionManagementError

from ..store import db
from .watchdog import Alarm

#: How long our SQLite connections wait for the one write lock, which a handler may hold.
_BUSY_SECONDS = 600


def patience(lease: float) -> float:
    """How long a silent server is waited for: there is still time to reconnect within a lease."""
    return max(1.0, lease / 3)


def install(role: str, lease: float) -> Any:
    """Give this thread its connection to the write alias, for a `loop`, a `job` or a `schedule`."""
    link: Any = connections.create_connection(db.alias())
    options = dict(link.settings_dict["OPTIONS"])
    link.settings_dict = {**link.settings_dict, "OPTIONS": options}
    link.zmsched_role, link.zmsched_lease = role, lease
    wait = math.ceil(patience(lease))
    if role != "job":
        # No heartbeat or schedule may wait for a pool slot, and no LISTEN may reach a borrower.
        options.pop("pool", None)
    if link.vendor == "sqlite":
        options["timeout"] = max(options.get("timeout", 0), _BUSY_SECONDS)
        options.setdefault("transaction_mode", "IMMEDIATE")
        # An open iterator() is a read lock, under which its own loop could never write.
        link.features.can_use_chunked_reads = False
    elif link.vendor == "postgresql":
        # Probes notice a server that has vanished, even in the middle of a handler's long query.
        probes = {"keepalives_idle": wait, "keepalives_interval": wait, "keepalives_count": 2}
        for option, value in {"connect_timeout": max(2, wait), **probes}.items():
            options.setdefault(option, value)
        options.setdefault("tcp_user_timeout", 3000 * wait)
        if role == "loop":
            from django.db.backends.postgresql.psycopg_any import IsolationLevel

            options.update(isolation_level=IsolationLevel.READ_COMMITTED, server_side_binding=False)
    elif link.vendor == "mysql":
        options.setdefault("connect_timeout", wait)
        if role == "loop":
            options.update(isolation_level="read committed", read_timeout=wait, write_timeout=wait)
    connections[db.alias()] = link
    return link


@contextmanager
def guarded(link: Any) -> Iterator[None]:
    """Break off a statement of ours to which PostgreSQL gives no answer. libpq would wait on."""
    if link.vendor != "postgresql":
        yield
        return
    alarm = Alarm(patience(link.zmsched_lease), lambda: _cut(link))

    def each_statement(execute: Callable[..., Any], *args: Any) -> Any:
        alarm.restart()
        return execute(*args)

    try:
        with link.execute_wrapper(each_statement):
            yield
    finally:
        alarm.cancel()


def _cut(link: Any) -> None:
    with suppress(Exception):  # The connection may be closed already, or not yet open.
        borrowed = socket.socket(fileno=link.connection.fileno())
        try:
            borrowed.shutdown(socket.SHUT_RDWR)
        finally:
            borrowed.detach()


def drop(link: Any) -> None:
    """Close a connection in whatever state, so that its next use opens a new one."""
    with suppress(Exception):
        link.close()
    link.connection = None
    link.in_atomic_block = link.needs_rollback = link.closed_in_transaction = False
    link.savepoint_ids, link.atomic_blocks, link.run_on_commit = [], [], []


class HandlerLinks:
    """Keeps a slot's connections open from one handler to the next, and usable."""

    #: A connection that has been idle this long is tested before a handler gets it.
    _TRUSTED_SECONDS = 1.0

    def __init__(self, role: str, lease: float) -> None:
        self._own = install(role, lease)
        self._all: list[Any] = list(connections.all())
        self._used_at = 0.0

    def before(self) -> None:
        now = time.monotonic()
        if now - self._used_at > self._TRUSTED_SECONDS:
            for link in self._all:
                if link.connection is not None and not self._usable(link, now):
                    drop(link)
            self._used_at = now

    def _usable(self, link: Any, now: float) -> bool:
        if link.settings_dict["CONN_MAX_AGE"] and now >= link.close_at:
            return False
        if link is not self._own:
            return bool(link.is_usable())
        with guarded(link):
            return bool(link.is_usable())

    def after(self, error: BaseException | None) -> BaseException | None:
        """The handler's error, or one of ours if what it wrote is about to be rolled back."""
        for link in self._all:
            if link.connection is None and not link.in_atomic_block:
                continue
            link.queries_log.clear()
            if link.in_atomic_block or _in_transaction(link):
                drop(link)
                error = error or TransactionManagementError(
                    f"the handler left a transaction open on {link.alias!r}; it was rolled back"
                )
            # After a failover the old server still answers, so an error is reason enough.
            elif (
                link.errors_occurred
                or isinstance(error, OperationalError | InternalError | InterfaceError)
                or link.autocommit != link.settings_dict["AUTOCOMMIT"]
                or _closed(link)
            ):
                drop(link)
            elif link.settings_dict["OPTIONS"].get("pool"):
                link.close()  # There may be fewer connections in the pool than slots.
            else:
                try:
                    db.allow_idling(link)
                except Error:
                    drop(link)
        return error

    def close(self) -> None:
        for link in self._all:
            drop(link)


def _closed(link: Any) -> bool:
    if link.vendor == "postgresql":
        return bool(link.connection.closed)
    if link.vendor == "mysql":
        return not link.connection.open
    try:
        return link.vendor == "sqlite" and link.connection.in_transaction is None
    except link.Database.Error:
        return True


def _in_transaction(link: Any) -> bool:
    """Also a raw BEGIN, of which Django knows nothing."""
    if _closed(link):
        return False
    if link.vendor == "postgresql":
        return bool(link.connection.info.transaction_status)
    if link.vendor == "sqlite":
        return bool(link.connection.in_transaction)
    return not link.autocommit
