"""Limits and batches for real processes, which name this module in MODULES."""

import time

from django_zmsched import Fixed, Limit, job

from .tasks import note


@job(name="sync", limit=Limit("crm", key="{tenant}", running=2))
def sync(tenant):
    began = time.time()
    time.sleep(0.02)
    note(f"sync {tenant}", f"{began} {time.time()}")


@job(name="call", limit=Limit("api", rate="10/s"))
def call():
    note("call", time.time())


@job(
    name="post", limit=Limit("book", key="{account}", ordered=True), backoff=Fixed(0.1), atomic=True
)
def post(ctx, account, number):
    if number % 4 == 0 and ctx.attempt == 1:
        raise ValueError
    note(f"post {account}", number)


@job(name="summary", atomic=True)
def summary(ctx):
    note(f"summary {ctx.batch.id}", ctx.batch.jobs.filter(state="done").count())
