"""Hides how the databases and their drivers differ in errors, time, locks and sessions."""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from .base import Vendor
from .mysql import MySQL
from .postgres import PostgreSQL
from .sqlite import SQLite

_SUPPORTED: dict[str, Vendor] = {"postgresql": PostgreSQL(), "mysql": MySQL(), "sqlite": SQLite()}


def of(connection: BaseDatabaseWrapper) -> Vendor:
    return _SUPPORTED[connection.vendor]


def if_supported(connection: BaseDatabaseWrapper) -> Vendor | None:
    """Return the `Vendor` for a connection, or None if we do not support its database or driver."""
    return None if driver_problem(connection) else _SUPPORTED.get(connection.vendor)


def driver_problem(connection: Any) -> str:
    """Say why we cannot use the driver of a database that we do support, or return ""."""
    vendor = _SUPPORTED.get(connection.vendor)
    driver = getattr(getattr(connection, "Database", None), "__name__", "")
    if vendor is None or not vendor.drivers or driver.startswith(vendor.drivers):
        return ""
    return (
        f"Database {connection.alias!r} uses the driver {driver!r}, whose times and errors "
        f"django_zmsched cannot rely on. Use the ENGINE 'django.db.backends.{connection.vendor}', "
        f"with {vendor.driver_packages}."
    )
