from types import SimpleNamespace

from django.db.backends.sqlite3 import base


class DatabaseWrapper(base.DatabaseWrapper):
    """It has a pool, as Oracle's has, that is not psycopg's. It cannot test its connection."""

    vendor = "foreign"
    pool = SimpleNamespace(max=2)

    def get_connection_params(self):
        return {key: each for key, each in super().get_connection_params().items() if key != "pool"}

    def is_usable(self):
        raise NotImplementedError
