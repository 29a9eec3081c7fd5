"""Tasks of `django.tasks`. Importing them needs the TASKS of tests/test_backend.py."""

import asyncio
from functools import wraps

import django
from django.db import transaction

from django_zmsched import GiveUp, cron, current_context

from .tasks import note, trace, wait_for_file

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


class Refusal(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


urgent_echo = echo.using(priority=99)


@task(priority=5, queue_name="mail")
def add(a, b, /):
    return a + b


@task
def record(key):
    note(key)


@task(takes_context=True)
async def introspect(context, ctx):
    await asyncio.sleep(0)
    return [context.attempt, context.task_result.id, context.task_result.status, ctx]


@task
async def refuse():
    raise Refusal("no")


@task
def double(half):
    return half * 2


@task
def marked():
    with transaction.atomic():
        current_context().mark_done()
    raise Refusal


@task
def unstorable():
    return object()


@task(takes_context=True, backend="patient")
def third_time(context):
    note("tried")
    if context.attempt < 3:
        raise KeyError(len(context.task_result.errors))
    return context.attempt


@task(backend="patient")
def charge(declined):
    note("charged")
    if declined:
        raise GiveUp


def with_client(function):
    return wraps(function)(lambda *args: function("client", *args))


@task
@with_client
def supplied(client, amount):
    return client, amount


@task(backend="immediate")
def foreign():
    return "foreign"


@task
def gated(folder):
    trace(folder, "started")
    wait_for_file(folder, "go")


@cron("1 * * * *", runs="once-per-cluster", payload={"key": "hourly"})
@task
def hourly(key):
    note(key)
