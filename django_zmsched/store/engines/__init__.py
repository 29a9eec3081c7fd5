"""Chooses the engine: the object that sends the most frequent SQL statements on jobs."""

from .. import db
from ..vendors.postgres import PostgreSQL
from .portable import Engine
from .postgres import PostgresEngine

#: This engine works on every database. It is also used to find the bad row when PostgreSQL's fails.
PORTABLE = Engine()
POSTGRES: Engine = PostgresEngine()


def current() -> Engine:
    return POSTGRES if isinstance(db.vendor(), PostgreSQL) else PORTABLE
