"""Jobs of each kind that fail with a secret at hand. It needs our backend in TASKS."""

import os
import sys
import threading

import django

from django_zmsched import bulk_job, job

from .adopted import app
from .tasks import record

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

_starting = threading.Lock()


def start_sentry():
    """Import and initialise it as late as can be, in the first handler of each process."""
    with _starting:
        if "sentry_sdk" not in sys.modules:
            exec(os.environ["START_SENTRY"], {})


def fail(kind, secret):
    start_sentry()
    record.using(delay=600).enqueue(secret)
    raise ValueError(kind)


thread = job(name="thread", attempts=1)(lambda secret: fail("thread", secret))
isolated = job(name="isolated", attempts=1, isolated=True)(lambda secret: fail("isolated", secret))


@job(name="async", attempts=1)
async def asynchronous(secret):
    start_sentry()
    raise ValueError("async")


@bulk_job(name="bulk", attempts=1)
def bulk(secrets):
    fail("bulk", secrets[0])


@bulk_job(name="bulk.atomic", atomic=True)
def returns(secrets):
    return secrets


@job(name="parent", attempts=1)
def parent(ctx, secret):
    kept = ctx.step("keep", lambda: secret, atomic=True)
    fail("workflow", ctx.call("child", returns.prepare(kept)))


@task
def framework(secret):
    fail("framework", secret)


@app.task(name="adopted")
def adopted(secret):
    fail("adopted", secret)


def enqueue_each(secret):
    for each in (thread, isolated, asynchronous, bulk, parent, framework):
        each.enqueue(secret)
    adopted.delay(secret)
