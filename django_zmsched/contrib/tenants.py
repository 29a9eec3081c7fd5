"""Supports django-tenants: a job runs in the schema that enqueued it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.db import connections

from ..common import extras
from ..declare.prepared import Prepared
from ..execution.context import Context, JobContext

with extras.required("tenants", "TenantMiddleware"):
    from django_tenants.utils import get_tenant_database_alias, schema_context

__all__ = ["TenantMiddleware"]

#: A job's metadata holds the schema's name under this key.
_SCHEMA = "tenant_schema"


class TenantMiddleware:
    """Runs each job in the schema of the tenant that enqueued it.

    Add it to ZMSCHED["MIDDLEWARE"].
    """

    def on_enqueue(self, prepared: Prepared) -> None:
        connection: Any = connections[get_tenant_database_alias()]
        prepared.metadata.setdefault(_SCHEMA, connection.schema_name)

    def around(self, ctx: Context) -> AbstractContextManager[object]:
        schema = ctx.metadata.get(_SCHEMA) if isinstance(ctx, JobContext) else None
        return schema_context(schema) if schema else nullcontext()
