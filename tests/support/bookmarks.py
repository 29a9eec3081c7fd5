"""Ways to have PostgreSQL's indexes read by bookmarks."""

import math
from contextlib import closing, contextmanager

from django.db import connection

from django_zmsched.store.bookmarks import horizon, looks


@contextmanager
def by_bookmarks(monkeypatch):
    """Use bookmarks in every thread, and never read an index from its head a second time.

    A write that forgets its stamp then loses its row for good, so that a test notices.
    """
    with monkeypatch.context() as patch:
        patch.setattr(looks, "are_in_use", lambda: True)
        patch.setattr(horizon, "rest_after", lambda began: math.inf)
        patch.setattr(horizon, "period", object())
        patch.setattr(horizon, "newest_replica", 2**31 - 1)
        patch.setattr(horizon, "check", lambda: None)
        patch.setattr(looks, "_GIVEN_UP", None)  # A look that fails raises.
        yield


@contextmanager
def old_snapshot():
    """Keep a REPEATABLE READ transaction open, as a backup does."""
    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        yield
