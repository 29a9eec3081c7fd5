"""Sends our own statements to PostgreSQL, each in one round trip."""

import selectors
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from django.db import Error

from ... import compat
from . import postgres_prepared
from .state import state_of

# These settings make the planner use indexes. A queue's statistics are always stale, and if they
# say that it is empty, the planner would read and sort the whole backlog for each claim.
_BY_INDEX = """
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
SET LOCAL enable_incremental_sort = off; SET LOCAL jit = off;
SET LOCAL plan_cache_mode = force_generic_plan;
"""
_TIMESTAMPTZ = 1184
Params = Mapping[str, Any] | list[Any]


def idle_limit(seconds: float) -> str:
    """Return an expression that has the server end the transaction if it sits idle for so long."""
    milliseconds = min(max(int(seconds * 1000), 1), 2**31 - 1)
    return f"set_config('idle_in_transaction_session_timeout', '{milliseconds}', true)"


def fetch(connection: Any, sql: str, params: Params, *, often: bool = False) -> list[Any]:
    """Run a statement and return its rows.

    Pass `often` for a frequent statement. It is then sent as a prepared statement, if the
    connection belongs to one of our background loops and is not in an atomic block.
    """
    if not (often and state_of(connection).role == "loop") or connection.in_atomic_block:
        return _fetch(connection, sql, params)
    try:
        return _fetch(connection, postgres_prepared.call_of(connection, sql), params)
    except Error as error:
        # 0A000 means that a migration has changed the type of a column that the statement returns.
        if sqlstate(error) not in (*postgres_prepared.SESSION_CHANGED, "0A000"):
            raise
    postgres_prepared.forbid(connection)
    return _fetch(connection, sql, params)


def sqlstate(error: Error) -> str | None:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


def _fetch(connection: Any, sql: str, params: Params) -> list[Any]:
    """Run a statement and return its rows.

    On a background loop's connection, the `_BY_INDEX` settings are sent in the same message, so
    that a pooler such as PgBouncer cannot send them to a different session.
    """
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if driver := getattr(connection.Database, "adapters", None):
            # Use psycopg's C parser for timestamps. Django's adds a Python call for each value.
            cursor.adapters.register_loader("timestamptz", driver.get_loader(_TIMESTAMPTZ, 0))
        if state_of(connection).role == "loop":
            cursor.execute(_BY_INDEX + sql, params)
        else:
            # Omit `_BY_INDEX`, which would affect the rest of the caller's transaction. Write the
            # parameters into the SQL, since this connection may use server-side binding, and the
            # server could not infer their types. The text then has results, so keep it from Sentry.
            compat.untraced(cursor).execute(connection.ops.compose_sql(sql, params))
        while cursor.description is None:  # Skip the SETs' results, which psycopg 3 gives first.
            cursor.nextset()
        return list(cursor.fetchall())


def can_send_last(connection: Any) -> bool:
    """Whether `send_last` may be used: with psycopg 3, and only just before a commit."""
    binds_itself = not connection.settings_dict["OPTIONS"].get("server_side_binding")
    is_psycopg3 = hasattr(connection.Database, "adapters")
    ends_here = compat.commits_at_once(connection) or compat.commits_on_exit(connection)
    return is_psycopg3 and binds_itself and ends_here


def send_last(connection: Any, sql: str, params: Sequence[Any]) -> int:
    """Send a transaction's last statement as a prepared one, and return its row count.

    The COMMIT is not sent in the same message. If it were, the statement could prevent the commit
    only by raising an error, and the server would then log the statement with its values.
    """
    connection.validate_no_broken_transaction()
    try:
        call = f"SET LOCAL enable_seqscan = off; {postgres_prepared.call_of(connection, sql)}"
        with connection.wrap_database_errors:
            cursor = connection.connection.execute(call, params)
    except Error as error:
        if sqlstate(error) in postgres_prepared.SESSION_CHANGED:
            postgres_prepared.forbid(connection)
        raise
    cursor.nextset()
    return int(cursor.rowcount)


def notifications(connection: Any, seconds: float) -> list[str]:
    """Return the payloads of NOTIFYs received, waiting up to `seconds` for the first."""
    driver = connection.connection
    with connection.wrap_database_errors, selectors.DefaultSelector() as selector:
        selector.register(driver.fileno(), selectors.EVENT_READ)
        if not selector.select(seconds):
            return []
        if callable(driver.notifies):  # psycopg 3
            return [each.payload for each in driver.notifies(timeout=0)]
        driver.poll()
        received, driver.notifies = driver.notifies, []
        return [each.payload for each in received]


def array(values: Sequence[object]) -> str:
    """Format values that need no quoting as an array literal, which is quicker than the driver."""
    return f"{{{','.join(map(str, values))}}}"


def texts(values: Collection[str]) -> str:
    """Format the values as a PostgreSQL array literal. The driver is slower at adapting a list."""
    quoted = (each.replace("\\", "\\\\").replace('"', '\\"') for each in values)
    return "{" + ",".join(f'"{each}"' for each in quoted) + "}"
