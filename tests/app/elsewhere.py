"""Jobs that use the project's other databases. Only processes that name this module know them."""

from asgiref.sync import sync_to_async
from django.db import connections

from django_zmsched import job


def ask(alias):
    with connections[alias].cursor() as cursor:
        cursor.execute("SELECT 1")
        return cursor.fetchone()[0]


asks = job(name="asks", attempts=1)(ask)
asks_isolated = job(name="asks.isolated", attempts=1, isolated=True)(lambda alias: ask(alias))


@job(name="asks.async", attempts=1)
async def asks_async(alias):
    return await sync_to_async(ask)(alias)
