from asgiref.sync import sync_to_async
from django.db import connection
from django_tenants.utils import schema_context

from django_zmsched import job
from django_zmsched.contrib.tenants import TenantMiddleware


def schema():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        return cursor.fetchone()[0]


looks = job(name="looks")(schema)
looks_atomically = job(name="looks.atomic", atomic=True, attempts=1)(schema)


@job(name="looks.async")
async def looks_async():
    return await sync_to_async(schema)()


@job(name="switches")
def switches():
    connection.set_schema("a")
    return schema()


@job(name="switches.async")
async def switches_async():
    connection.set_schema("a")


@job(name="backend")
def backend():
    schema()
    return connection.connection.info.backend_pid


class Subclass(TenantMiddleware):
    pass


class InB:
    def around(self, ctx):
        return schema_context("b")
