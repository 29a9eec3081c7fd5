"""Fields and indexes that mean the same on every database. Migrations import them."""

from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.ddl_references import Statement

if TYPE_CHECKING:
    CharField = models.CharField[Any, Any]
    TextField = models.TextField[Any, Any]
else:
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
