"""Rows for the admin and the command line to look at."""

from datetime import timedelta

from django_zmsched import enqueue
from django_zmsched.declare.definition import Definition
from django_zmsched.models import Job, Replica, Run
from django_zmsched.store import db
from django_zmsched.store.schedules import definitions, runs
from django_zmsched.store.schedules.leases import DatabaseLeaseStore
from django_zmsched.testing import drain
from tests.app import tasks
from tests.support.waiting import until

SECRET = "s3cret-marker"


def replica(name="web-1", *, silent=False, trouble="", **serves):
    now = db.now()
    declared = {"jobs": ["record", "fail"], "queues": None, "slots": 8, "schedules": {}}
    return Replica.objects.create(
        name=name,
        started_at=now,
        beat_at=now - timedelta(minutes=5 * silent),
        expires_at=now + timedelta(hours=-1 if silent else 1),
        trouble=trouble,
        serves=declared | serves,
    )


def changed(job, **columns):
    Job.objects.filter(pk=job.pk).update(**columns)
    return fresh(job)


def fresh(row):
    row.refresh_from_db()
    return row


def due(name="record", **options):
    return enqueue(name, {"key": "k"}, **options)


def later(**options):
    return tasks.record.using(delay=timedelta(days=400), **options).enqueue("k", SECRET)


def ran(job):
    drain(on_error=lambda *args: None)
    return fresh(job)


def wait_for_a_beat():
    """Waits until the only replica has beaten again, and so has outlived what was done to it."""
    beat = Replica.objects.get().beat_at
    until(lambda: Replica.objects.get().beat_at > beat)


def dead(**options):
    return ran(tasks.fail.using(attempts=1, **options).enqueue(SECRET))


def coded_schedule(name="nightly", **definition):
    """The row that a replica writes for a schedule in its code."""
    row = definitions._new(name, Definition(cron="30 2 * * *", **definition), "f", db.now())
    row.save()
    return row


def run(name="nightly", outcome="failed", **columns) -> Run:
    record = runs.new(name, db.now(), outcome, **{"finished_at": db.now(), **columns})
    record.save()
    return record


def held_lease(name="nightly", holder="web-1"):
    """Returns the run that holds it."""
    assert DatabaseLeaseStore().acquire(name, holder, timedelta(minutes=1))
    return run(name, "running", replica=holder, started_at=db.now(), finished_at=None)
