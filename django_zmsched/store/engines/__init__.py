"""Chooses the engine, which has the statements on jobs that run most often."""

from .. import db
from ..vendors.postgres import PostgreSQL
from .portable import Engine
from .postgres import PostgresEngine

#: This engine works on every database. It also singles out a row that a quicker one failed on.
PORTABLE = Engine()
POSTGRES: Engine = PostgresEngine()


def current() -> Engine:
    return POSTGRES if isinstance(db.vendor(), PostgreSQL) else PORTABLE
