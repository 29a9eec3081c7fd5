import json
import selectors
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db import DataError, Error, InterfaceError, OperationalError

from ... import compat
from ...models.schema import TRANSACTION_ID
from . import postgres_prepared, postgres_snapshots
from .base import ErrorKind, Hold, Landmark, Vendor, execute
from .postgres_calls import fetch, idle_limit, sqlstate
from .state import state_of

#: Prefer poll(), which checks one socket in one system call, where epoll would make three.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
#: The prefixes of SQLSTATE for each kind of error.
_KINDS: dict[ErrorKind, tuple[str, ...]] = {
    # These are a serialization failure, a deadlock, and a lost prepared statement.
    "contention": ("40001", "40P01", *postgres_prepared.SESSION_CHANGED),
    # These concern the connection, a read-only server, timeouts, login, resources and shutdown.
    "outage": ("08", "25006", "25P03", "28", "3D", "53", "55P03", "57", "58"),
    # These concern bad data, constraints, triggers, a value that is too large, and corruption.
    "row": ("22", "23", "27", "44", "P0", "54000", "XX001"),
}


class PostgreSQL(Vendor):
    drivers, driver_packages = ("psycopg",), "psycopg or psycopg2"
    now, stamp = "clock_timestamp()", TRANSACTION_ID
    stores_instants = has_notifications = needs_watchdog = lists_snapshots = True

    def configure(self, connection: Any, *, for_loop: bool, patience: int) -> None:
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        options = connection.settings_dict["OPTIONS"]
        # Keepalives notice a server that has vanished, even in a handler's long query.
        for option, value in {
            "connect_timeout": max(2, patience),
            "keepalives_idle": patience,
            "keepalives_interval": patience,
            "keepalives_count": 2,
            "tcp_user_timeout": 3000 * patience,
        }.items():
            options.setdefault(option, value)
        if for_loop:
            options.update(isolation_level=IsolationLevel.READ_COMMITTED, server_side_binding=False)
            _ReadCommitted(connection)
        if for_loop or (connection.settings_dict["AUTOCOMMIT"] and not options.get("pool")):
            postgres_prepared.allow(connection)

    def classify(self, error: Error) -> ErrorKind:
        if state := sqlstate(error):
            return next((kind for kind, of in _KINDS.items() if state.startswith(of)), "other")
        if isinstance(error, OperationalError | InterfaceError):
            return "outage"
        return "row" if isinstance(error, DataError) else "other"

    def is_closed(self, connection: Any) -> bool:
        return bool(connection.connection.closed)

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.connection.info.transaction_status)

    def looks_unfit(self, connection: Any, for_writing: bool) -> bool:
        raw = connection.connection
        if raw.closed:
            return True
        # From version 14, the server reports these settings whenever they change.
        flags = ("default_transaction_read_only", "in_hot_standby") if for_writing else ()
        if any(raw.info.parameter_status(flag) == "on" for flag in flags):
            return True
        # Data on an idle connection's socket almost always means that the server has closed it.
        with _Selector() as selector:
            selector.register(raw.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))

    def cancel(self, connection: Any, seconds: float) -> None:
        with suppress(Exception):
            raw = connection.connection
            if hasattr(raw, "cancel_safe"):  # psycopg 3
                raw.cancel_safe(timeout=seconds)
            else:
                raw.cancel()

    def snapshot_holds(self, connection: Any) -> list[Hold]:
        return postgres_snapshots.holds(connection)

    def landmarks(self, connection: Any, now: datetime) -> list[Landmark]:
        return postgres_snapshots.landmarks(connection, now)

    def prefer_indexes(self, connection: Any) -> None:
        execute(connection, "SET LOCAL enable_seqscan = off; SET LOCAL jit = off")

    def limit_idling(self, connection: Any, seconds: float) -> None:
        execute(connection, f"SELECT {idle_limit(seconds)}")

    def update_and_limit_idling(
        self, connection: Any, sql: str, params: Sequence[Any], seconds: float
    ) -> int:
        return execute(connection, f"{sql} RETURNING {idle_limit(seconds)}", params)

    def row_by_index(self, connection: Any, sql: str, params: Sequence[Any]) -> Sequence[Any]:
        return tuple(fetch(connection, sql, list(params))[0])

    def update_each(self, connection: Any, instances: Sequence[Any], fields: list[Any]) -> None:
        if state_of(connection).role != "loop":
            # The fast path below uses `fetch`, which would write the data into the SQL text on any
            # connection but a background loop's. So use ordinary query parameters on those.
            super().update_each(connection, instances, fields)
            return
        meta = instances[0]._meta
        # Read `vars`, since the attribute of a `DecryptingTextField` would give its plain text.
        rows = [
            {field.column: vars(each)[field.attname] for field in (meta.pk, *fields)}
            for each in instances
        ]
        table, key = meta.db_table, meta.pk.column
        copied = (f"{field.column} = given.{field.column}" for field in fields)
        changes = ", ".join([*copied, *self._stamping(meta)])
        # Look each row up by itself. Given a plain join, the planner may read the whole index.
        found = f"SELECT ctid FROM {table} WHERE {key} = given.{key} LIMIT 1"
        fetch(
            connection,
            f"UPDATE {table} SET {changes} FROM json_populate_recordset(NULL::{table}, %(rows)s) "
            f"given, LATERAL ({found}) found WHERE {table}.ctid = found.ctid RETURNING 1",
            {"rows": json.dumps(rows, default=str, ensure_ascii=False)},
        )


class _ReadCommitted:
    """Keeps a connection at READ COMMITTED in autocommit too, where the server's default applies.

    The driver's isolation level applies only to BEGIN, and a session-wide SET would leak to a
    pooler's other clients. So under a stricter default, each statement is prefixed with a SET.
    """

    def __init__(self, connection: Any) -> None:
        self._connection, self._needed = connection, False
        compat.around_connect(connection, self._connect)
        compat.wrap_statements(connection, self._execute)

    def _connect(self, connect: Callable[[], None]) -> None:
        self._needed = False
        connect()
        with self._connection.connection.cursor() as cursor:
            cursor.execute("SHOW default_transaction_isolation")
            self._needed = cursor.fetchone()[0] != "read committed"

    def _execute(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        if not self._needed or many or not self._connection.autocommit or not isinstance(sql, str):
            return execute(sql, params, many, context)
        result = execute(
            f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {sql}", params, many, context
        )
        if hasattr(cursor := context["cursor"].cursor, "pgresult"):
            cursor.nextset()  # Skip the SET's result, at which psycopg 3 starts.
        return result
