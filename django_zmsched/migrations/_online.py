"""Migration operations that keep replicas working, and can run again after an interruption.

Use them in a non-atomic migration. Each locks only one table, so it cannot deadlock with a replica.
It waits only briefly for that lock and then retries, since other queries queue behind it.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from django.db import OperationalError, migrations, models, transaction
from django.db.migrations.operations.base import Operation

from ..common.logs import logger
from ..models.schema import TRANSACTION_ID
from . import _blockers

_POSTGRES_WAIT = "250ms"
#: Seconds that MySQL may wait for a table lock. It accepts only whole seconds, so 1 is the least.
_MYSQL_WAIT = 1
#: Seconds between tries for a lock, so that the queries that queued behind ours can catch up.
_PAUSE = 1


class AddColumns(Operation):
    """Adds nullable columns, which the database can do without rewriting the table's rows."""

    def __init__(self, model_name: str, fields: dict[str, Any]) -> None:
        self.model_name, self.fields = model_name, fields
        adds: list[Operation] = [migrations.AddField(model_name, *each) for each in fields.items()]
        self._plain = migrations.SeparateDatabaseAndState(adds, adds)

    def describe(self) -> str:
        return f"Add columns to {self.model_name}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        self._plain.state_forwards(app_label, state)

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model = after.apps.get_model(app_label, self.model_name)
        table = model._meta.db_table

        def add() -> None:
            present = set() if editor.collect_sql else _columns(editor, table)
            if missing := [name for name in self.fields if name not in present]:
                with _locking_briefly(editor, table):
                    for name in missing:
                        editor.add_field(model, model._meta.get_field(name))

        if self.allow_migrate_model(editor.connection.alias, model):
            _persist(editor, table, add)

    def database_backwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        self._plain.database_backwards(app_label, editor, before, after)


class CreateTable(migrations.CreateModel):
    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model = after.apps.get_model(app_label, self.name)
        table, connection = model._meta.db_table, editor.connection

        def create() -> None:
            if editor.collect_sql or table not in connection.introspection.table_names():
                earlier, editor.deferred_sql = editor.deferred_sql, []
                try:
                    with _transaction(editor):
                        editor.create_model(model)
                        for statement in editor.deferred_sql:
                            editor.execute(statement, None)
                finally:
                    editor.deferred_sql = earlier
            else:  # On MySQL, an interrupted migration may have made the table but no indexes.
                for index in model._meta.indexes:
                    _add_index(editor, model, index)

        if self.allow_migrate_model(connection.alias, model):
            _persist(editor, table, create)


class AddIndexOnline(migrations.AddIndex):
    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model = after.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(editor.connection.alias, model):
            _persist(editor, model._meta.db_table, lambda: _add_index(editor, model, self.index))


class IndexStamps(Operation):
    """On PostgreSQL, makes every insert stamp its row, and indexes the stamped rows that match."""

    def __init__(self, model_name: str, name: str, condition: models.Q) -> None:
        self.model_name = model_name
        stamped = models.Q(stamp__isnull=False) & condition
        self._index = models.Index(fields=["stamp"], name=name, condition=stamped)

    def describe(self) -> str:
        return f"Index the stamps of {self.model_name}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """Change no model, since the other databases have neither the default nor the index."""

    def database_forwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        model, connection = after.apps.get_model(app_label, self.model_name), editor.connection
        table = model._meta.db_table

        def add() -> None:
            # A default also stamps the rows that release 1.1 inserts.
            with _locking_briefly(editor, table):
                default = f"ALTER COLUMN stamp SET DEFAULT {TRANSACTION_ID}"
                editor.execute(f"ALTER TABLE {editor.quote_name(table)} {default}")
            _add_index(editor, model, self._index)

        if connection.vendor == "postgresql" and self.allow_migrate_model(connection.alias, model):
            _persist(editor, table, add)

    def database_backwards(self, app_label: str, editor: Any, before: Any, after: Any) -> None:
        """Do nothing, since the default and the index go with their column."""


def _add_index(editor: Any, model: type[models.Model], index: models.Index) -> None:
    connection = editor.connection
    while connection.vendor == "postgresql" and _is_being_built(editor, index.name):
        time.sleep(_PAUSE)
    if not editor.collect_sql and _has_index(editor, model._meta.db_table, index.name):
        return
    if connection.vendor != "postgresql" or connection.in_atomic_block:
        with _locking_briefly(editor, model._meta.db_table):
            editor.add_index(model, index)
    elif editor.collect_sql or not _add_index_if_unused(editor, model, index):
        # An interrupted build leaves an invalid index behind, so drop that before building.
        editor.remove_index(model, index, concurrently=True)
        editor.add_index(model, index, concurrently=True)


def _add_index_if_unused(editor: Any, model: type[models.Model], index: models.Index) -> bool:
    """On a first install, build an index the plain way, and return whether that was done.

    A concurrent build would wait for every older query in the database, whatever that reads.
    """
    table = model._meta.db_table
    if not _is_unused(editor, table):
        return False
    with _locking_briefly(editor, table):
        editor.execute(f"LOCK TABLE {editor.quote_name(table)} IN SHARE MODE")
        # Ask again, since a large insert may have committed while we waited for the lock.
        if unused := _is_unused(editor, table):
            editor.remove_index(model, index)
            editor.add_index(model, index)
    return unused


def _is_unused(editor: Any, table: str) -> bool:
    """Whether neither this table nor that of the replicas takes any room, even for deleted rows."""
    with editor.connection.cursor() as cursor:
        sizes = "SELECT pg_relation_size(%s) + pg_relation_size('django_zmsched_replica')"
        cursor.execute(sizes, [table])
        return not cursor.fetchone()[0]


def _columns(editor: Any, table: str) -> set[str]:
    with editor.connection.cursor() as cursor:
        described = editor.connection.introspection.get_table_description(cursor, table)
    return {each.name for each in described}


def _is_being_built(editor: Any, name: str) -> bool:
    """Whether PostgreSQL is still building the index for an earlier, killed `migrate`."""
    if editor.collect_sql or editor.connection.in_atomic_block:
        return False
    with editor.connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_stat_activity "
            "WHERE datname = current_database() AND state = 'active' AND starts_with(query, %s)",
            [f"CREATE INDEX CONCURRENTLY {editor.quote_name(name)}"],
        )
        return cursor.fetchone() is not None


def _has_index(editor: Any, table: str, name: str) -> bool:
    with editor.connection.cursor() as cursor:
        if editor.connection.vendor != "postgresql":
            return name in editor.connection.introspection.get_constraints(cursor, table)
        valid = "SELECT 1 FROM pg_index WHERE indexrelid = to_regclass(%s) AND indisvalid"
        cursor.execute(valid, [name])
        return cursor.fetchone() is not None


@contextmanager
def _transaction(editor: Any) -> Iterator[None]:
    if editor.connection.features.can_rollback_ddl:
        with transaction.atomic(editor.connection.alias):
            yield
    else:
        yield


@contextmanager
def _locking_briefly(editor: Any, table: str) -> Iterator[None]:
    vendor = editor.connection.vendor
    with _transaction(editor):
        if vendor == "postgresql" and not editor.collect_sql:
            # Take a weak lock first: it blocks no replica, and makes autovacuum release the table.
            editor.execute(f"LOCK TABLE {editor.quote_name(table)} IN SHARE UPDATE EXCLUSIVE MODE")
            editor.execute(f"SET LOCAL lock_timeout = '{_POSTGRES_WAIT}'")
        elif vendor == "mysql":
            editor.execute("SET @zmsched_wait = @@SESSION.lock_wait_timeout")
            editor.execute(f"SET SESSION lock_wait_timeout = {_MYSQL_WAIT}")
        try:
            yield
        finally:
            if vendor == "mysql":
                editor.execute("SET SESSION lock_wait_timeout = @zmsched_wait")


def _persist(editor: Any, table: str, change: Callable[[], None]) -> None:
    connection, told = editor.connection, False
    can_ask = connection.vendor == "postgresql" and not editor.collect_sql
    with _blockers.logged(connection, table) if can_ask else nullcontext():
        while True:
            try:
                return change()
            except OperationalError as error:
                if connection.in_atomic_block or not _is_about_a_lock(error):
                    raise
            if not told:
                logger.warning("A transaction holds %s. The migration tries until that ends", table)
                told = True
            time.sleep(_PAUSE)


def _is_about_a_lock(error: OperationalError) -> bool:
    cause = error.__cause__
    return (
        (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)) in ("55P03", "40P01")
        or error.args[:1] in ((1205,), (1213,))
        or getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    )
