from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from django.db import Error

from ...models.schema import STAMPED

#: What an error means to us:
#: - `contention`: another transaction was in the way, and trying again at once may work;
#: - `outage`: the database cannot be used for now, whatever the statement;
#: - `row`: a row's content was refused, and always will be;
#: - `other`: none of those, as with a missing column or privilege.
ErrorKind = Literal["contention", "outage", "row", "other"]


class SnapshotHolder(NamedTuple):
    """Who holds a snapshot. A field is None if it does not apply, or is hidden from our user."""

    kind: Literal["session", "standby", "slot", "prepared"]
    pid: int | None = None
    role: str | None = None
    database: str | None = None
    application: str | None = None
    client: str | None = None
    #: The name of a replication slot, or the gid of a prepared transaction.
    name: str | None = None


class Hold(NamedTuple):
    """Something that keeps the database from removing old versions of rows."""

    holder: SnapshotHolder
    #: How long ago its transaction began, if the database says.
    seconds: float | None
    #: The id of the oldest transaction whose changes it holds back, if the database says.
    xid: int | None = None


class Landmark(NamedTuple):
    """A transaction that ran from `seconds` to `seconds + slack` ago, by which to date others."""

    xid: int
    seconds: float
    slack: float = 0


class Vendor(ABC):
    now: str
    #: How the modules of the drivers that we know begin, and what to install. Empty means any.
    drivers: tuple[str, ...] = ()
    driver_packages = ""
    #: The SQL for the size in bytes of the column that is put in its braces.
    bytes_of = "OCTET_LENGTH({})"
    #: The SQL that stamps a row with its transaction, or "" if this database needs no bookmarks.
    stamp = ""
    has_notifications = False
    #: Whether `in_transaction` asks the driver, and so is right even with AUTOCOMMIT off.
    sees_transactions = True
    #: Whether the database stores absolute times, and not local times in the connection's zone.
    stores_instants = False
    #: Whether one write transaction keeps every other from starting.
    has_one_writer = False
    #: Whether a SELECT without a lock may miss the row that an INSERT has just conflicted with.
    reads_miss_conflicts = False
    #: Whether an INSERT that waits for a taken key can deadlock with the UPDATE that frees the key.
    locks_gaps = False
    #: Whether an insert's row count leaves out the rows that `skip_taken_keys` skipped.
    counts_new_rows = True
    #: Whether its driver would wait for ever on a connection that has gone silent.
    needs_watchdog = False
    #: Whether it implements `snapshot_holds`.
    lists_snapshots = False
    skip_taken_keys = "ON CONFLICT (key_digest, key_scope) WHERE key_digest IS NOT NULL DO NOTHING"

    @abstractmethod
    def configure(self, connection: Any, *, for_loop: bool, patience: int) -> None:
        """Set the options of one of our connections, which is not yet open."""

    @abstractmethod
    def classify(self, error: Error) -> ErrorKind: ...

    @abstractmethod
    def is_closed(self, connection: Any) -> bool: ...

    @abstractmethod
    def in_transaction(self, connection: Any) -> bool:
        """Whether the connection is in a transaction, including a raw BEGIN if the driver knows."""

    def looks_unfit(self, connection: Any, for_writing: bool) -> bool:
        """Whether an idle connection is known, without a round trip, to be closed or read-only."""
        return False

    def prepare_to_cancel(self, connection: Any) -> None:
        """Save what `cancel` will need. Called by the thread that has opened the connection."""
        return

    @abstractmethod
    def cancel(self, connection: Any, seconds: float) -> None:
        """From another thread, ask the server to end the running statement. It never raises."""

    def unsupported(self, connection: Any) -> str | None:
        """Return why this server's version is not supported, or None if it is."""
        return None

    def defers_write_lock(self, connection: Any) -> bool:
        """Whether a transaction takes the write lock only at its first write, and not at BEGIN."""
        # Such a transaction fails if it has read, and another connection has written since.
        return False

    def repeats_reads(self, connection: Any) -> bool:
        """Whether a plain SELECT may go on showing a row that an UPDATE has found changed."""
        return False

    def is_private(self, connection: Any) -> bool:
        """Whether no other connection can open this database."""
        return False

    def take_write_lock(self, connection: Any) -> None:
        """Begin a write transaction by taking the lock, on a database that has one writer."""
        return

    def prefer_indexes(self, connection: Any) -> None:
        """Have the rest of this transaction find rows by index, whatever the statistics say."""
        return

    def limit_idling(self, connection: Any, seconds: float) -> None:
        """Have the server end this transaction, and free its locks, if the process freezes."""
        return

    def allow_idling(self, connection: Any) -> None:
        """Undo `limit_idling`, on databases where its timeout outlasts the transaction."""
        return

    def update_and_limit_idling(
        self, connection: Any, sql: str, params: Sequence[Any], seconds: float
    ) -> int:
        count = execute(connection, sql, params)
        self.limit_idling(connection, seconds)
        return count

    def snapshot_holds(self, connection: Any) -> list[Hold]:
        """List what holds a snapshot that covers our tables, apart from this connection."""
        return []

    def landmarks(self, connection: Any, now: datetime) -> list[Landmark]:
        """List some transactions whose times are known, to date a `Hold` by its `xid`."""
        return []

    def row_by_index(self, connection: Any, sql: str, params: Sequence[Any]) -> Sequence[Any]:
        """Run a query that needs only the first entries of indexes, and return its one row.

        A vendor may override this to keep the planner from scanning a table instead.
        """
        return row(connection, sql, params)

    def update_each(self, connection: Any, instances: Sequence[Any], fields: list[Any]) -> None:
        quote, meta = connection.ops.quote_name, instances[0]._meta
        fields = [*fields, meta.pk]
        *changes, where = (f"{quote(field.column)} = %s" for field in fields)
        changes += self._stamping(meta)
        update = f"UPDATE {quote(meta.db_table)} SET {', '.join(changes)} WHERE {where}"
        values = [
            [field.get_db_prep_save(getattr(each, field.attname), connection) for field in fields]
            for each in instances
        ]
        with connection.cursor() as cursor:
            cursor.executemany(update, values)

    def _stamping(self, meta: Any) -> list[str]:
        return [f"stamp = {self.stamp}"] if self.stamp and meta.db_table in STAMPED else []


def row(connection: Any, sql: str, params: Sequence[Any]) -> Sequence[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, list(params))
        return tuple(cursor.fetchone())


def rows(connection: Any, sql: str, params: Sequence[Any] = ()) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, list(params))
        return list(cursor.fetchall())


def execute(connection: Any, sql: str, params: Sequence[Any] = ()) -> int:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.rowcount)
