"""Hides how the databases and their drivers differ in errors, time, locks and sessions."""

from django.db.backends.base.base import BaseDatabaseWrapper

from .base import Vendor
from .mysql import MySQL
from .postgres import PostgreSQL
from .sqlite import SQLite

_SUPPORTED: dict[str, Vendor] = {"postgresql": PostgreSQL(), "mysql": MySQL(), "sqlite": SQLite()}


def of(connection: BaseDatabaseWrapper) -> Vendor:
    return _SUPPORTED[connection.vendor]


def if_supported(connection: BaseDatabaseWrapper) -> Vendor | None:
    """Return the `Vendor` for a connection, or None if we do not support its kind of database."""
    return _SUPPORTED.get(connection.vendor)
