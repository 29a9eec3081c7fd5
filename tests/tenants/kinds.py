"""The other kinds of job, which say in which schema they ran. It needs our backend in TASKS."""

import django

from django_zmsched import Fixed, batch, bulk_job, job

from .tasks import looks, looks_async, schema

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task

isolated = job(name="isolated", isolated=True)(lambda: schema())
after_failure = job(name="after.failure")(lambda job_id: schema())


@job(name="fails", attempts=1, on_failure=after_failure)
def fails():
    raise ValueError


@bulk_job(name="bulk", size=10, backoff=Fixed(0))
def bulk(items):
    return [schema()] * len(items)


@job(name="parent")
def parent(ctx):
    [child] = ctx.gather("child", [looks.prepare()])
    return child if child == schema() else "mixed"


@job(name="parent.async")
async def parent_async(ctx):
    await looks.aenqueue()
    return await ctx.acall("child", looks_async.prepare())


@task
def framework():
    return schema()


def enqueue_each():
    for each in (isolated, fails, parent, parent_async, framework):
        each.enqueue()
    bulk.enqueue(1), bulk.enqueue(2)
    batch([looks.prepare()], then=looks.prepare())
