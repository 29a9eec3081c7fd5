import time

from django.db import connection

from django_zmsched import GiveUp, bulk_job, job
from tests.app.models import Effect
from tests.app.tasks import note
from tests.chaos.tasks import PATIENT

SIZE = 8
CALLS = {"size": SIZE, "wait": 0.3, "group_by": "{item[tenant]}", **PATIENT}
#: An item with one of these flaws fails its first attempt, by its entry or with its whole call.
PASSING = ("fails once", "raises once")
#: An item with one of these never succeeds.
FATAL = ("gives up", "is poison")


def _entry(item, ctx):
    if item["flaw"] == "fails once" and ctx.attempt == 1:
        return ValueError(item["flaw"])
    return GiveUp(item["flaw"]) if item["flaw"] == "gives up" else ctx.dedupe_key


def _raise_for_flaws(items, contexts):
    for item, ctx in zip(items, contexts, strict=True):
        if item["flaw"] == "raises once" and ctx.attempt == 1:
            raise ValueError(item["flaw"])
        if item["flaw"] == "is poison":
            raise GiveUp(item["flaw"])


def _work(items, contexts):
    entries = [*map(_entry, items, contexts)]
    note("call", f"{len(items)} {len({item['tenant'] for item in items})}")
    Effect.objects.bulk_create(
        Effect(key=ctx.dedupe_key, detail=str(ctx.due_at.timestamp()))
        for ctx, entry in zip(contexts, entries, strict=True)
        if not isinstance(entry, Exception)
    )
    return entries


@bulk_job(name="bulk", atomic=True, keep=0, **CALLS)
def bulk(ctx, items):
    """Its items have dedupe keys, so their rows have to stay in spite of `keep`."""
    entries = _work(items, ctx.items)
    _raise_for_flaws(items, ctx.items)
    # A call outlasts a round of the load, so that the next round can cancel one of its items.
    # SQLite runs atomic handlers singly, so there they cannot be slow.
    time.sleep(0 if connection.vendor == "sqlite" else 0.3)
    return entries


@bulk_job(name="plain bulk", **CALLS)
def plain_bulk(ctx, items):
    """It raises before it writes, so that only a fault repeats an effect."""
    _raise_for_flaws(items, ctx.items)
    time.sleep(0.1)
    return _work(items, ctx.items)


@job(name="fleeting", atomic=True, keep=0, **PATIENT)
def fleeting(key):
    note(key)


@bulk_job(name="fleeting bulk", atomic=True, keep=1, size=SIZE, **PATIENT)
def fleeting_bulk(keys):
    Effect.objects.bulk_create(Effect(key=key) for key in keys)


@job(name="lasting", atomic=True, keep=86400, **PATIENT)
def lasting(key):
    note(key)


#: The names of the jobs whose rows are gone within seconds.
FLEETING = (fleeting.name, fleeting_bulk.name)
