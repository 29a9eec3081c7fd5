import os
import time

from django.db import transaction

from django_zmsched import GiveUp, Limit, job
from tests.app.tasks import note, trace
from tests.chaos.tasks import PATIENT, RATE, RUNNING, atomic, gate

PER_HOUR = 4


@job(name="held", **PATIENT)
def held(ctx):
    """Runs until its gate opens."""
    trace(os.environ["CHAOS_STARTS"], ctx.dedupe_key)
    while not gate(ctx.dedupe_key).exists():
        if ctx.signal.aborted:
            return
        time.sleep(0.02)
    with transaction.atomic():
        note(ctx.dedupe_key)
        ctx.mark_done()


@job(name="mended", atomic=True, **PATIENT)
def mended(ctx):
    if not gate(ctx.dedupe_key).exists():
        raise GiveUp("not yet")
    note(ctx.dedupe_key)


@job(name="parent", **PATIENT)
def parent(ctx, side):
    ctx.call("child", atomic.using(dedupe_key=f"child {side}", queue=side).prepare())
    ctx.step("last", lambda: note(ctx.dedupe_key), atomic=True)


@job(name="hourly", atomic=True, limit=Limit("post", key="{side}", rate=f"{PER_HOUR}/h"), **PATIENT)
def hourly(ctx, side):
    note(ctx.dedupe_key)


@job(name="narrow", limit=Limit("door", running=RUNNING), **PATIENT)
def narrow(ctx):
    """Not atomic, since SQLite runs those singly whatever the limit."""
    began = time.time()
    time.sleep(0.1)
    ended = time.time()
    with transaction.atomic():
        note(ctx.dedupe_key, f"door {began} {ended}")
        ctx.mark_done()


@job(name="paced", limit=Limit("tap", rate=f"{RATE}/s"), **PATIENT)
def paced(ctx):
    began = time.time()
    with transaction.atomic():
        note(ctx.dedupe_key, began)
        ctx.mark_done()


@job(name="noted", atomic=True, **PATIENT)
def noted(ctx, key):
    note(f"{key} {ctx.scheduled_for.timestamp():.0f}" if ctx.scheduled_for else key)
