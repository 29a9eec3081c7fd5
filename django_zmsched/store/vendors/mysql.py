import math
from contextlib import closing, suppress
from typing import Any

from django.db import DataError, Error, IntegrityError, InterfaceError

from .base import ErrorKind, Hold, SnapshotHolder, Vendor, execute, rows
from .state import state_of

#: The server's error numbers by kind. Numbers 2000 to 2999 are the client's, and mean an outage.
_KINDS: dict[ErrorKind, set[int]] = {
    # These are a row that has changed since the snapshot, a lock timeout and a deadlock.
    "contention": {1020, 1205, 1213},
    "outage": {
        *(1021, 1114),  # The disk is full.
        *(1040, 1203, 1226),  # There are too many connections.
        *(1044, 1045, 1049),  # The login is refused.
        *(1047, 1053, 1317, 1927, 1969, 3024, 4031),  # It shut down, was killed or timed out.
        *(1290, 1792, 1836),  # The server is read-only.
    },
    "row": {
        *(1267, 1270, 1271, 1292, 1300, 1366, 3854, 3988),  # A character or a date is invalid.
        *(1118, 1153),  # The row or the packet is too large.
        *(1644, 3819, 4025),  # A trigger or a check has refused the row.
    },
}
# The server does not say who has a read view. Under REPEATABLE READ a transaction keeps its first,
# and under READ COMMITTED each statement has its own. `trx_started` is in the time zone of the
# server's machine, whatever the session's is.
_READ_VIEWS = """
SELECT trx_mysql_thread_id, user, db, host, IF(
    trx_isolation_level = 'REPEATABLE READ',
    TIMESTAMPDIFF(SECOND, CONVERT_TZ(trx_started, 'SYSTEM', '+00:00'), UTC_TIMESTAMP()),
    time
)
FROM information_schema.innodb_trx JOIN information_schema.processlist ON id = trx_mysql_thread_id
WHERE id <> CONNECTION_ID() AND (
    trx_isolation_level = 'REPEATABLE READ'
    OR trx_isolation_level = 'READ COMMITTED' AND trx_query IS NOT NULL
)
"""


class MySQL(Vendor):
    now = "UTC_TIMESTAMP(6)"
    drivers, driver_packages = ("MySQLdb", "pymysql"), "mysqlclient or PyMySQL"
    reads_miss_conflicts = locks_gaps = lists_snapshots = True
    counts_new_rows = sees_transactions = False
    skip_taken_keys = "ON DUPLICATE KEY UPDATE token = token"

    def configure(self, connection: Any, *, for_loop: bool, patience: int) -> None:
        options = connection.settings_dict["OPTIONS"]
        options.setdefault("connect_timeout", patience)
        if for_loop:
            options.update(
                isolation_level="read committed", read_timeout=patience, write_timeout=patience
            )

    def classify(self, error: Error) -> ErrorKind:
        number = error.args[0] if error.args and isinstance(error.args[0], int) else 0
        if isinstance(error, InterfaceError) or 2000 <= number < 3000:
            return "outage"
        if isinstance(error, DataError | IntegrityError):
            return "row"
        return next((kind for kind, numbers in _KINDS.items() if number in numbers), "other")

    def is_closed(self, connection: Any) -> bool:
        return not connection.connection.open

    def in_transaction(self, connection: Any) -> bool:
        return not connection.autocommit

    def repeats_reads(self, connection: Any) -> bool:
        return bool(connection.isolation_level != "read committed")

    def unsupported(self, connection: Any) -> str | None:
        if connection.features.has_select_for_update_skip_locked:
            return None
        return "This server has no SKIP LOCKED. Use MariaDB 10.6 or MySQL 8, or later."

    def prepare_to_cancel(self, connection: Any) -> None:
        # The id is read now, since the driver refuses to give it while a statement runs.
        state_of(connection).thread_id = connection.connection.thread_id()

    def cancel(self, connection: Any, seconds: float) -> None:
        with suppress(Exception):
            params = {**connection.get_connection_params(), "connect_timeout": math.ceil(seconds)}
            with closing(connection.Database.connect(**params)) as other:
                other.cursor().execute("KILL QUERY %s", [state_of(connection).thread_id])

    def snapshot_holds(self, connection: Any) -> list[Hold]:
        return [
            Hold(SnapshotHolder("session", pid, role, database, client=client), float(seconds))
            for pid, role, database, client, seconds in rows(connection, _READ_VIEWS)
        ]

    def limit_idling(self, connection: Any, seconds: float) -> None:
        # MySQL's timeout stays in force after the transaction ends. So set it only on our own
        # connections, and never on the project's.
        if (state := state_of(connection)).role:
            setting = _idle_timeout(connection)
            execute(connection, f"SET SESSION {setting} = %s", [math.ceil(seconds)])
            state.limits_idling = True
            if not connection.mysql_is_mariadb:
                connection.on_commit(lambda: self.allow_idling(connection), robust=True)

    def allow_idling(self, connection: Any) -> None:
        if (state := state_of(connection)).limits_idling:
            state.limits_idling = False
            execute(connection, f"SET SESSION {_idle_timeout(connection)} = DEFAULT")


def _idle_timeout(connection: Any) -> str:
    """Return the name of the session setting that ends idle transactions."""
    # MySQL has only `wait_timeout`, which also ends a connection that is in no transaction.
    return "idle_transaction_timeout" if connection.mysql_is_mariadb else "wait_timeout"
