"""Jobs for the relay's tests. Only processes that name this module in MODULES know them."""

import asyncio
import os
import time

from django.db import connection

from django_zmsched import Fixed, Limit, job

from .models import Effect
from .tasks import note, trace


@job(name="relayed.context", queue="relayed")
def context(ctx):
    return [ctx.correlation_id, ctx.metadata]


@job(name="relayed.traced", queue="relayed")
def traced():
    from opentelemetry.trace import get_current_span

    return get_current_span().get_span_context().trace_id


@job(name="relayed.async", queue="relayed")
async def asynchronous():
    await asyncio.sleep(0)
    await Effect.objects.acreate(key="async")


@job(name="relayed.disconnects", queue="relayed", backoff=Fixed(0))
def disconnects(ctx):
    if ctx.attempt == 1:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
    note("reconnected")


@job(name="relayed.limited", queue="relayed", limit=Limit("relayed", running=1))
def limited():
    began = time.time()
    time.sleep(0.05)
    return [began, time.time()]


@job(name="relayed.poison", queue="relayed")
def poison(folder):
    trace(folder, "poisoned")
    os._exit(1)
