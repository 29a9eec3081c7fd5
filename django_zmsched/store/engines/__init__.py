"""The statements on jobs that run most often. PostgreSQL has quicker ones of its own."""

from .. import db
from ..vendors.postgres import PostgreSQL
from .portable import Engine
from .postgres import PostgresEngine

#: It works on every database, and is the way to single out a row that another engine failed on.
PORTABLE = Engine()
POSTGRES: Engine = PostgresEngine()


def current() -> Engine:
    return POSTGRES if isinstance(db.vendor(), PostgreSQL) else PORTABLE
