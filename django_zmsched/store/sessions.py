"""One database connection of a slot: kept from job to job, and as good as new for each."""

import re
import time
from collections.abc import Callable
from typing import Any

from django.db import Error

from .. import compat
from . import vendors
from .connections import guarded

#: A connection that has been idle this long is tested before a handler gets it.
TRUSTED_SECONDS = 1.0
#: One that has answered this recently is not even looked at, which takes a system call.
_JUST_NOW = 0.002
#: Statements whose effect outlasts their transaction. The exceptions to SET end with it, or are
#: the store's own and undone by it.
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
    # The ORM's statements begin with one of these, and are most of them.
    ordinary = sql.startswith(("select ", "insert ", "update ", "delete ")) and ";" not in sql
    if not ordinary and _STARTS_SESSION_STATE.search(sql):
        return True
    suspect = "_lock" in sql or "set_config" in sql or " temp" in sql
    return suspect and bool(_CALLS_SESSION_STATE.search(sql))


def _is_manual(connection: Any) -> bool:
    return not compat.commits_at_once(connection)


class Session:
    """It learns what a handler has done by reading its statements, which costs no round trip."""

    def __init__(self, connection: Any, *, is_ours: bool) -> None:
        """`is_ours` for the write alias. A project's other databases may be of any kind."""
        self.connection, self._is_ours = connection, is_ours
        self._vendor = vendors.if_supported(connection)
        self._pooled = bool(connection.settings_dict["OPTIONS"].get("pool"))
        #: django-tenants keeps a schema on the connection object, and sets it for each cursor.
        self._first_tenant = connection.tenant if hasattr(connection, "set_tenant") else None
        self._tested_at = self._answered_at = 0.0
        self._changed = self._has_connected = False
        #: The monotonic time at which it last failed to connect.
        self.refused_at: float | None = None
        compat.wrap_statements(connection, self._read_statement)
        compat.around_connect(connection, self._connect)
        compat.share_between_threads(connection)  # With the event loop, which is lent it.

    def _read_statement(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        text = (
            sql.as_string(compat.driver(self.connection)) if hasattr(sql, "as_string") else str(sql)
        )
        if not self._changed and changes_session(text):
            self._changed = self._first_tenant is None or not text.startswith("SET search_path = ")
        result = execute(sql, *rest)
        self._answered_at = time.monotonic()
        return result

    def _connect(self, connect: Callable[[], None]) -> None:
        self._has_connected = True
        try:
            connect()
            # After a failover, each connection that waits in the pool is a bad one.
            for _ in range(compat.pool_size(self.connection) if self._pooled else 0):
                if not self._looks_unfit():
                    break
                compat.drop_from_pool(self.connection)
                connect()
        except Exception:
            self.refused_at = time.monotonic()
            raise
        self._changed = False  # What sets up a new connection is meant to stay.

    def _looks_unfit(self) -> bool:
        return bool(self._vendor and self._vendor.looks_unfit(self.connection, self._is_ours))

    def make_usable(self) -> None:
        """Before a handler."""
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
            return bool(self.connection.is_usable())
        with guarded(self.connection):
            return bool(self.connection.is_usable())

    def _has_other_tenant(self) -> bool:
        return self._first_tenant is not None and self.connection.tenant is not self._first_tenant

    def restore(self, *, suspect: bool) -> bool:
        """After a handler. Returns whether it had left a transaction open, which is rolled back."""
        connection, vendor = self.connection, self._vendor
        if self._has_other_tenant():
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
            # After a failover the old server still answers, so an error is reason enough.
            or suspect
            or compat.had_errors(connection)
            or not compat.has_usual_autocommit(connection)
        ):
            compat.discard(connection)
        elif self._pooled:
            connection.close()  # There may be fewer connections in the pool than slots.
        elif vendor:
            try:
                vendor.allow_idling(connection)
            except Error:
                compat.discard(connection)
        return bool(left_open)
