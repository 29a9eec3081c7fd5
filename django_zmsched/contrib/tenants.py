"""Supports django-tenants: a job runs in the schema that enqueued it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.db import connections

from ..common import extras
from ..declare.prepared import Prepared
from ..exceptions import GiveUp
from ..execution.context import Context, JobContext

with extras.required("tenants", "TenantMiddleware"):
    from django_tenants.utils import (
        get_public_schema_name,
        get_tenant_database_alias,
        schema_context,
    )

__all__ = ["TenantMiddleware"]

#: A job's metadata holds the schema's name under this key.
_SCHEMA = "tenant_schema"


class TenantMiddleware:
    """Runs each job in the schema of the tenant that enqueued it.

    It applies without being listed. List it in ZMSCHED["MIDDLEWARE"] only to choose its place.
    """

    def on_enqueue(self, prepared: Prepared) -> None:
        connection: Any = connections[get_tenant_database_alias()]
        prepared.metadata.setdefault(_SCHEMA, connection.schema_name)

    def zmsched_guard(self, ctx: Context) -> None:
        """Give the job up if its schema is gone, since PostgreSQL would use the public one."""
        if (schema := _schema_of(ctx)) and schema != get_public_schema_name():
            with connections[get_tenant_database_alias()].cursor() as cursor:
                cursor.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [str(schema)])
                if cursor.fetchone() is None:
                    raise GiveUp(f"the schema of its tenant, {schema!r}, does not exist")

    def around(self, ctx: Context) -> AbstractContextManager[object]:
        return schema_context(schema) if (schema := _schema_of(ctx)) else nullcontext()


def _schema_of(ctx: Context) -> Any:
    return ctx.metadata.get(_SCHEMA) if isinstance(ctx, JobContext) else None
