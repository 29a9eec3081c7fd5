"""Fields and indexes that mean the same on every database. Migrations import them."""

from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.ddl_references import Statement
from django.db.models.query_utils import DeferredAttribute

from .. import encryption

if TYPE_CHECKING:
    BigIntegerField = models.BigIntegerField[Any, Any]
    CharField = models.CharField[Any, Any]
    TextField = models.TextField[Any, Any]
else:
    BigIntegerField = models.BigIntegerField
    CharField = models.CharField
    TextField = models.TextField


class ExactCharField(CharField):
    """A string that is compared byte by byte. By default MySQL treats `a`, `A` and `á` as equal."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        collation = {"mysql": "utf8mb4_bin", "postgresql": "C"}.get(connection.vendor)
        return {**super().db_parameters(connection), "collation": collation}


class UnicodeTextField(TextField):
    """A text that takes any character, even if MySQL's default character set has no emoji."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        collation = "utf8mb4_bin" if connection.vendor == "mysql" else None
        return {**super().db_parameters(connection), "collation": collation}


class _Decrypting(DeferredAttribute):
    def __get__(self, instance: Any, cls: Any = None) -> Any:
        stored: Any = super().__get__(instance, cls)
        if not (isinstance(stored, str) and encryption.is_encrypted(stored)):
            return stored
        plain = encryption.Decrypted(encryption.shown(stored))
        plain.stored = stored
        return plain

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.field.attname] = _as_stored(value)


def _as_stored(value: Any) -> Any:
    return value.stored if isinstance(value, encryption.Decrypted) else value


class DecryptingTextField(UnicodeTextField):
    """A public column that may be encrypted. Its attribute gives the plain text."""

    descriptor_class = _Decrypting

    def get_prep_value(self, value: Any) -> Any:
        return super().get_prep_value(_as_stored(value))

    def value_from_object(self, obj: models.Model) -> Any:
        return _as_stored(super().value_from_object(obj))

    def deconstruct(self) -> Any:
        name, _, args, kwargs = super().deconstruct()
        return name, f"{__name__}.{UnicodeTextField.__name__}", args, kwargs


#: On PostgreSQL, the SQL for the id of the present transaction.
TRANSACTION_ID = "pg_current_xact_id()::text::bigint"
#: For each table that has a stamp, the rows that are in the index of stamps. Only PostgreSQL has
#: that index, so it is made by a migration and is not in any model's `Meta`. No condition here may
#: imply that of another partial index, or the planner might read all of that one instead.
STAMPED = {
    "django_zmsched_job": "stamp IS NOT NULL AND (finished_at IS NULL OR awaited_at IS NOT NULL)",
    **{
        f"django_zmsched_{table}": "stamp IS NOT NULL"
        for table in ("arrival", "inboxitem", "limituser", "nudge", "schedule")
    },
}


class Stamp(models.Func):
    """The id of the present transaction on PostgreSQL, and NULL on any other database."""

    template, output_field = "NULL", models.BigIntegerField()

    def as_postgresql(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, template=TRANSACTION_ID, **extra)


class StampField(BigIntegerField):
    """The transaction that last made a row wait. `store.bookmarks` finds new rows by it.

    Saving a row stamps it, unless the column `unless_null` is NULL. An `update()` that makes a row
    wait, or changes its place in line, has to set `stamp=Stamp()` itself.
    """

    def __init__(self, unless_null: str = "") -> None:
        super().__init__(null=True, editable=False)
        self._unless_null = unless_null

    def deconstruct(self) -> Any:
        return self.name, "django.db.models.BigIntegerField", [], {"null": True, "editable": False}

    def clone(self) -> Any:
        return models.BigIntegerField(null=True, editable=False)

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        waits = not self._unless_null or getattr(model_instance, self._unless_null) is not None
        return Stamp() if waits else None


class PartialIndex(models.Index):
    """An index of only the rows that match `where`.

    MySQL has no partial indexes. There it indexes every row, and the columns that `where` compares
    with a value are put first in the index.
    """

    def __init__(
        self, *, fields: list[str], name: str, where: dict[str, Any], unique: bool = False
    ) -> None:
        super().__init__(fields=fields, name=name)
        self.where = where
        self.unique = unique

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, {**kwargs, "where": self.where, "unique": self.unique}

    def create_sql(
        self,
        model: type[models.Model],
        schema_editor: BaseDatabaseSchemaEditor,
        using: str = "",
        **kwargs: Any,
    ) -> Statement:
        if schema_editor.connection.features.supports_partial_indexes:
            condition = models.Q(**self.where)
            index = models.Index(fields=self.fields, name=self.name, condition=condition)
        else:
            leading = [column for column in self.where if "__" not in column]
            index = models.Index(fields=[*leading, *self.fields], name=self.name)
        statement = index.create_sql(model, schema_editor, using, **kwargs)
        if self.unique:
            statement.template = statement.template.replace("INDEX", "UNIQUE INDEX", 1)
        return statement
