from collections.abc import Sequence
from typing import Any

from django.db import DataError, Error, InterfaceError, OperationalError

from .base import ErrorKind, Vendor, execute

#: By the start of the SQLSTATE.
_KINDS: dict[ErrorKind, tuple[str, ...]] = {
    # Serialization failure, deadlock.
    "contention": ("40001", "40P01"),
    # Connection, read-only, idle timeouts, login, resources, lock timeout, shutdown, system.
    "outage": ("08", "25006", "25P03", "28", "3D", "53", "55P03", "57", "58"),
    # Data, constraints, triggers, a value too large, corrupt data.
    "row": ("22", "23", "27", "44", "P0", "54000", "XX001"),
}


class PostgreSQL(Vendor):
    now = "clock_timestamp()"
    has_own_job_statements = has_notifications = needs_watchdog = True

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

    def classify(self, error: Error) -> ErrorKind:
        cause = error.__cause__
        state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if state:
            return next((kind for kind, of in _KINDS.items() if state.startswith(of)), "other")
        if isinstance(error, OperationalError | InterfaceError):
            return "outage"
        return "row" if isinstance(error, DataError) else "other"

    def is_closed(self, connection: Any) -> bool:
        return bool(connection.connection.closed)

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.connection.info.transaction_status)

    def limit_idling(self, connection: Any, seconds: float) -> None:
        execute(connection, f"SELECT {_idle_limit(seconds)}")

    def update_and_limit_idling(
        self, connection: Any, sql: str, params: Sequence[Any], seconds: float
    ) -> int:
        return execute(connection, f"{sql} RETURNING {_idle_limit(seconds)}", params)


def _idle_limit(seconds: float) -> str:
    milliseconds = min(max(int(seconds * 1000), 1), 2**31 - 1)
    return f"set_config('idle_in_transaction_session_timeout', '{milliseconds}', true)"
