import os
import time
from pathlib import Path

from django.db import connection, transaction

from django_zmsched import Fixed, Limit, cron, job
from tests.app.tasks import note, trace

#: Enough for an outage to fail a job many times over without killing it.
PATIENT = {"attempts": 200, "backoff": Fixed(0.2)}
RUNNING, RATE = 2, 20


def gate(key):
    return Path(os.environ["CHAOS_STARTS"], f"go {key}")


@job(name="atomic", atomic=True, **PATIENT)
def atomic(ctx, seconds=0):
    time.sleep(seconds)
    note(ctx.dedupe_key, ctx.due_at.timestamp())


@job(name="plain", **PATIENT)
def plain(ctx, seconds=0):
    time.sleep(seconds)
    note(ctx.dedupe_key)


@job(name="marking", **PATIENT)
def marking(ctx, queue):
    """It has no connection while it waits, so it reaches its marker even through a failover."""
    connection.close()
    while not gate(queue).exists():
        time.sleep(0.02)
    with transaction.atomic():
        note(ctx.dedupe_key)
        ctx.mark_done()


@job(name="isolated", isolated=True, atomic=True, kill_after=1, **PATIENT)
def isolated(ctx, dies):
    note(ctx.dedupe_key)
    if dies and ctx.attempt == 1:
        os._exit(1)
    time.sleep(0.01 if connection.vendor == "sqlite" else 0.2)


def starts_of(key):
    return Path(os.environ["CHAOS_STARTS"], key)


def _once(ctx):
    with starts_of(ctx.dedupe_key).open("a") as starts:
        print(time.time(), file=starts)
    time.sleep(0.3)


once = job(name="once", rerun=False, **PATIENT)(_once)
once_isolated = job(name="once isolated", rerun=False, isolated=True, **PATIENT)(_once)


EVENTS = 3


@job(name="flow child", atomic=True, **PATIENT)
def flow_child(key):
    note(key)
    return key


@job(name="flow", **PATIENT)
def flow(ctx):
    key, received = ctx.step("key", lambda: ctx.dedupe_key), []
    for n in range(EVENTS):
        ctx.step("note", lambda n=n: (time.sleep(0.01), note(f"{key} step {n}")), atomic=True)
        ctx.step("plain", lambda n=n: note(f"plain step {n} of {key}"))
        received.append(ctx.receive("event"))
    ctx.sleep("pause", 0.2)
    keys = [f"{key} child {n}" for n in range(2)]
    if ctx.gather("children", map(flow_child.prepare, keys)) == keys:
        ctx.step("last", lambda: note(key, received), atomic=True)


STEPS = 300


@job(name="stepper", **PATIENT)
def stepper(ctx, path):
    """Returns its events, up to one without a value."""
    with Path(path).open("a", buffering=1) as steps:
        for n in range(STEPS):
            ctx.step("step", lambda n=n: print(n, file=steps))
    return list(iter(lambda: ctx.receive("event"), None))


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


@job(name="unruly", retry_on=BaseException, **PATIENT)
def unruly(ctx, how):
    """Misbehaves at its first attempt."""
    if ctx.attempt == 1:
        if how == "exits":
            raise SystemExit("\N{FIRE}\x00")
        if how == "is unprintable":
            raise Unprintable
        transaction.atomic().__enter__()
        return note(ctx.dedupe_key)
    with transaction.atomic():
        note(ctx.dedupe_key)
        ctx.mark_done()
    return object() if how == "exits" else "\N{FIRE}"


def probe():
    """Each replica knows this under a name of its own."""


@job(name="limited", atomic=True, limit=Limit("crm", key="{tenant}", running=RUNNING), **PATIENT)
def limited(ctx, tenant):
    began = time.time()
    time.sleep(0.02)
    note(ctx.dedupe_key, f"{tenant} {began} {time.time()}")


@job(name="plain limited", limit=Limit("places", running=RUNNING), **PATIENT)
def plain_limited(ctx):
    """It passes its room on. A handler may outlive its claim, so the table is watched instead."""
    time.sleep(0.02)
    note(ctx.dedupe_key)


@job(name="rated", atomic=True, limit=Limit("api", rate=f"{RATE}/s"), **PATIENT)
def rated(ctx):
    note(ctx.dedupe_key, time.time())


@job(name="ordered", atomic=True, limit=Limit("book", ordered=True), **PATIENT)
def ordered(ctx):
    note(ctx.dedupe_key)


@job(name="callback", atomic=True, **PATIENT)
def callback(ctx):
    note(f"batch {ctx.batch.id}", ctx.batch.jobs.exclude(state="done").count())


@cron("* * * * * *", name="tick", runs="once-per-cluster", atomic=True)
def tick(ctx):
    instant = f"tick {ctx.scheduled_for.timestamp():.0f}"
    trace(os.environ["CHAOS_STARTS"], instant)
    note(instant)


@cron("* * * * * *", name="durable", runs="once-per-cluster")
@job(name="durable", atomic=True, priority=1, **PATIENT)
def durable(ctx):
    note(f"durable {ctx.scheduled_for.timestamp():.0f}")


if seat := os.environ.get("CHAOS_SEAT"):
    own_probe = job(name=f"probe {seat}")(probe)
