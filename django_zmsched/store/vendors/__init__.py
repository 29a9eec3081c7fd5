"""All that differs by database."""

from django.db.backends.base.base import BaseDatabaseWrapper

from .base import Vendor
from .mysql import MySQL
from .postgres import PostgreSQL
from .sqlite import SQLite

SUPPORTED: dict[str, Vendor] = {"postgresql": PostgreSQL(), "mysql": MySQL(), "sqlite": SQLite()}


def of(connection: BaseDatabaseWrapper) -> Vendor:
    return SUPPORTED[connection.vendor]
