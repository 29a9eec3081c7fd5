"""Prepares the statements that run most, since planning a small one takes longer than running it.

A prepared statement's plan must be right for a table of any size, with any statistics.
"""

import hashlib
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ... import compat
from .state import state_of

#: These errors say that a prepared statement is missing or exists already, so somebody else has
#: changed the session.
SESSION_CHANGED = ("26000", "42P05")


def allow(connection: Any) -> None:
    """Allow prepared statements on a connection that is private to us and not yet open."""
    compat.around_connect(connection, partial(_connect, connection))


def _connect(connection: Any, connect: Callable[[], None]) -> None:
    connect()
    with connection.wrap_database_errors, connection.connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        # A pooler such as PgBouncer reports a made-up process id on connecting, so the two differ.
        pooled = cursor.fetchone()[0] != connection.connection.info.backend_pid
    state = state_of(connection)
    state.behind_pooler, state.prepared = pooled, None if pooled else set()
    state.bookmarks = {}


def is_allowed(connection: Any) -> bool:
    connection.ensure_connection()
    return state_of(connection).prepared is not None


def forbid(connection: Any) -> None:
    """Stop using prepared statements on this connection, until it connects again."""
    state_of(connection).prepared = None


def call_of(connection: Any, sql: str) -> str:
    """Return an EXECUTE with the same parameters as `sql`, or `sql` if it may not be prepared."""
    connection.ensure_connection()
    if (prepared := state_of(connection).prepared) is None:
        return sql
    name, prepare, execute = _forms(sql)
    if name not in prepared:
        # Bypass Django's cursor. `Session` watches the statements sent through it, and would
        # discard the connection, thinking that a handler had changed the session with this PREPARE.
        with connection.wrap_database_errors, connection.connection.cursor() as cursor:
            cursor.execute(prepare)
        prepared.add(name)
    return execute


@lru_cache
def _forms(sql: str) -> tuple[str, str, str]:
    # Name it after its first WITH query, so that it can be recognised in pg_stat_activity.
    [part, *_] = re.findall(r"(\w+) AS \(", sql)
    name = f"zmsched_{part}_{hashlib.sha256(sql.encode()).hexdigest()[:16]}"
    given: list[str] = []

    def number(place: re.Match[str]) -> str:
        if place[0] == "%s" or place[0] not in given:
            given.append(place[0])
            return f"${len(given)}"
        return f"${given.index(place[0]) + 1}"

    prepare = f"PREPARE {name} AS " + re.sub(r"%(\(\w+\))?s", number, sql)
    return name, prepare, f"EXECUTE {name}({', '.join(given)})" if given else f"EXECUTE {name}"
