"""Chooses the engine: the object that sends the most frequent SQL statements on jobs."""

from .. import db
from ..bookmarks import looks
from ..vendors.postgres import PostgreSQL
from .portable import Engine
from .postgres import PostgresEngine
from .postgres.bookmarked import BookmarkedEngine

#: This engine works on every database. On PostgreSQL it is also the fallback: when a statement of
#: `POSTGRES` fails, this engine is used to find the bad row.
PORTABLE = Engine()
POSTGRES: Engine = PostgresEngine()
BOOKMARKED: Engine = BookmarkedEngine()


def current() -> Engine:
    if not isinstance(db.vendor(), PostgreSQL):
        return PORTABLE
    return BOOKMARKED if looks.are_in_use() else POSTGRES
