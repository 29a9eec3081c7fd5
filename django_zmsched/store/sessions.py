"""Reuses a worker thread's database connection from job to job, and cleans it up in between."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import Error

from .. import compat
from . import vendors
from .connections import guarded

#: Before a handler gets a connection, it is tested if its last test was over this many seconds ago.
TRUSTED_SECONDS = 1.0
#: If a connection answered this recently (in seconds), we do not check whether it has been closed.
_JUST_NOW = 0.002
#: Matches SQL that changes session state, after which a connection cannot be reused. It leaves out
#: the forms of SET that end with the transaction, and those that we send and undo ourselves.
_STARTS_SESSION_STATE = re.compile(
    r"(?:^|;)(?:\s|/\*.*?\*/|--[^\n]*\n)*(?:"
    r"set\s+(?!local\b|transaction\b|constraints\b|session (?:idle_transaction|wait)_timeout)"
    r"|(?:use|listen|prepare|deallocate|declare|reset|discard|load|do|call|attach|lock\s+tables?)\s"
    r"|pragma\s[^;]*=|create\s+(?:\w+\s+){0,2}?temp)",
    re.DOTALL,
)
_CALLS_SESSION_STATE = re.compile(
    r"pg_(?:try_)?advisory_lock|get_lock\s*\(|set_config\s*\((?![^;()]*,\s*true\s*\))|into\s+temp"
)


def changes_session(sql: str) -> bool:
    sql = sql.lower()
    # Most statements are the ORM's, which begin like this and can skip the slow search.
    ordinary = sql.startswith(("select ", "insert ", "update ", "delete ")) and ";" not in sql
    if not ordinary and _STARTS_SESSION_STATE.search(sql):
        return True
    suspect = "_lock" in sql or "set_config" in sql or " temp" in sql
    return suspect and bool(_CALLS_SESSION_STATE.search(sql))


def _is_manual(connection: Any) -> bool:
    return not compat.commits_at_once(connection)


class Session:
    """Watches one connection's statements, to see whether a handler changed session state."""

    def __init__(self, connection: Any, *, is_ours: bool) -> None:
        """`is_ours` is True for the database that has django-zmsched's tables.

        The project's other databases may be of a kind that we do not support.
        """
        self.connection, self._is_ours = connection, is_ours
        self._vendor = vendors.if_supported(connection)
        self._pooled = bool(connection.settings_dict["OPTIONS"].get("pool"))
        #: Whether we can tell an open transaction. With AUTOCOMMIT off, only the driver can.
        self._sees_transactions = connection.settings_dict["AUTOCOMMIT"] or (
            self._vendor is not None and self._vendor.sees_transactions
        )
        #: Under django-tenants, the tenant to switch back to after each handler.
        self._first_tenant = connection.tenant if hasattr(connection, "set_tenant") else None
        self._tested_at = self._answered_at = 0.0
        self._changed = self._has_connected = False
        #: The monotonic time at which it last failed to connect.
        self.refused_at: float | None = None
        compat.wrap_statements(connection, self._read_statement)
        compat.around_connect(connection, self._connect)
        compat.share_between_threads(connection)  # The event loop borrows it for async jobs.

    def _read_statement(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        is_composed = hasattr(sql, "as_string")
        text = sql.as_string(compat.driver(self.connection)) if is_composed else str(sql)
        if not self._changed and changes_session(text):
            self._changed = self._first_tenant is None or not text.startswith("SET search_path = ")
        result = execute(sql, *rest)
        self._answered_at = time.monotonic()
        return result

    def _connect(self, connect: Callable[[], None]) -> None:
        self._has_connected = True
        try:
            connect()
            # After a failover every pooled connection is broken, so drop them until one works.
            # Only PostgreSQL's ever look unfit, so no other kind of pool is touched.
            dropped = 0
            while self._pooled and self._looks_unfit():
                if (dropped := dropped + 1) > compat.pool_size(self.connection):
                    break
                compat.drop_from_pool(self.connection)
                connect()
        except Exception:
            self.refused_at = time.monotonic()
            raise
        self._changed = False  # Settings made while connecting are not a handler's changes.

    def _looks_unfit(self) -> bool:
        return bool(self._vendor and self._vendor.looks_unfit(self.connection, self._is_ours))

    def make_usable(self) -> None:
        """Before a handler runs, discard the connection if it is broken or too old."""
        connection = self.connection
        if not self._has_connected or compat.driver(connection) is None:
            return
        now = time.monotonic()
        if (self._is_ours and now - self._answered_at > _JUST_NOW and self._looks_unfit()) or (
            now - self._tested_at > TRUSTED_SECONDS and not self._answers(now)
        ):
            compat.discard(connection)

    def _answers(self, now: float) -> bool:
        self._tested_at = now
        if compat.is_past_max_age(self.connection, now):
            return False
        if not self._is_ours:
            with suppress(Exception):  # Not every backend implements the test.
                return bool(self.connection.is_usable())
            return False
        with guarded(self.connection):
            return bool(self.connection.is_usable())

    def restore(self, *, suspect: bool) -> bool:
        """Clean up after a handler, rolling back any transaction that it left open.

        Returns True if there was such a transaction.
        """
        connection, vendor = self.connection, self._vendor
        if self._first_tenant is not None and connection.tenant is not self._first_tenant:
            connection.set_tenant(self._first_tenant)
        if not self._has_connected:
            return False
        unopened, in_block = compat.driver(connection) is None, compat.in_atomic_block(connection)
        if unopened and not in_block:
            return False
        compat.forget_queries(connection)
        closed = unopened or bool(vendor and vendor.is_closed(connection))
        in_transaction = vendor.in_transaction if vendor else _is_manual
        left_open = in_block or (not closed and in_transaction(connection))
        if (
            left_open
            or closed
            or self._changed
            # Discard the connection after any error, since after a failover it may still be
            # connected to the old server.
            or suspect
            or compat.had_errors(connection)
            or not compat.has_usual_autocommit(connection)
        ):
            compat.discard(connection)
        elif self._pooled:
            connection.close()  # Return it to the pool, which other threads may be waiting for.
        elif vendor:
            try:
                vendor.allow_idling(connection)
            except Error:
                compat.discard(connection)
        return bool(in_block or (left_open and self._sees_transactions))
