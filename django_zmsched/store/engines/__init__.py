"""Chooses the engine: the object that sends the most frequent SQL statements on jobs."""

from .. import db
from ..vendors.postgres import PostgreSQL
from .portable import Engine
from .postgres import PostgresEngine

#: This engine works on every database. On PostgreSQL it is also the fallback: when a statement of
#: `POSTGRES` fails, this engine is used to find the bad row.
PORTABLE = Engine()
POSTGRES: Engine = PostgresEngine()


def current() -> Engine:
    return POSTGRES if isinstance(db.vendor(), PostgreSQL) else PORTABLE
