from contextlib import suppress
from typing import Any

from django.db import Error, OperationalError

from ... import compat
from ...models import Lease
from .base import ErrorKind, Vendor, execute

#: How long our connections wait for the one write lock, which a handler may hold.
_BUSY_SECONDS = 600
#: The prefixes of error names, after `SQLITE_`, for each kind of error.
_KINDS: dict[ErrorKind, tuple[str, ...]] = {
    "contention": ("BUSY", "LOCKED"),
    "outage": ("CANTOPEN", "FULL", "INTERRUPT", "IOERR", "NOMEM", "PROTOCOL", "READONLY"),
    "row": ("CONSTRAINT", "MISMATCH", "TOOBIG"),
}


class SQLite(Vendor):
    now = "strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now')"
    bytes_of = "LENGTH(CAST({} AS BLOB))"
    has_one_writer = True

    def configure(self, connection: Any, *, for_loop: bool, patience: int) -> None:
        options = connection.settings_dict["OPTIONS"]
        options["timeout"] = max(options.get("timeout", 0), _BUSY_SECONDS)
        options.setdefault("transaction_mode", "IMMEDIATE")
        # An unfinished `QuerySet.iterator()` holds a read lock, which can make a write fail inside
        # the `for` loop over it. So have iterators fetch all their rows at once.
        compat.fetch_iterators_whole(connection)

    def classify(self, error: Error) -> ErrorKind:
        if name := getattr(error.__cause__, "sqlite_errorname", "").removeprefix("SQLITE_"):
            return next((kind for kind, of in _KINDS.items() if name.startswith(of)), "other")
        # The driver raises an error of its own for a stored text that is not UTF-8.
        return "row" if isinstance(error, OperationalError) and "decode" in str(error) else "other"

    def is_closed(self, connection: Any) -> bool:
        try:
            self.in_transaction(connection)
        except connection.Database.Error:
            return True
        return False

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.connection.in_transaction)

    def cancel(self, connection: Any, seconds: float) -> None:
        with suppress(Exception):
            connection.connection.interrupt()

    def defers_write_lock(self, connection: Any) -> bool:
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode")
        return str(mode).upper() not in ("IMMEDIATE", "EXCLUSIVE")

    def is_private(self, connection: Any) -> bool:
        return bool(connection.is_in_memory_db())

    def take_write_lock(self, connection: Any) -> None:
        # This DELETE matches no row, but takes the write lock now. If the transaction read first,
        # taking the lock would fail whenever another connection had written since that read.
        execute(connection, f"DELETE FROM {Lease._meta.db_table} WHERE 0")
