"""Large tables in seconds: make one row the ordinary way, and have PostgreSQL copy it."""

from datetime import timedelta

from django.db import connection, models

from django_zmsched import enqueue
from django_zmsched.models import Batch, Job, Schedule, Step
from tests.bench.project import tasks
from tests.bench.systems.base import System
from tests.bench.trials.workers import Workers, expect

# Inside the default retention, or the worker would be measured while it prunes.
HISTORY = timedelta(days=6)

AGE = "(%(count)s - copy) * %(step)s"
MILLISECONDS = f"(extract(epoch FROM now() - {AGE}) * 1000)::bigint"
ORDERED_UUID = f"""overlay(
    replace(gen_random_uuid()::text, '-', '')
    PLACING lpad(to_hex({MILLISECONDS}), 12, '0') || '7' FROM 1
)::uuid"""


def history(system: System, finished: int, future: int, dead: int) -> None:
    done_job, dead_job = tasks.noop.enqueue(n=0), tasks.give_up.enqueue()
    with Workers(system) as workers:
        workers.wait_until(
            lambda: Job.objects.filter(state__in=["done", "dead"]).count() == 2, "two jobs ended"
        )
    clone(done_job, finished, over=HISTORY)
    clone(dead_job, dead, over=HISTORY)
    clone(tasks.noop.using(delay=timedelta(days=30)).enqueue(n=0), future, over=HISTORY)
    settle()


def trouble(system: System, state: str, count: int) -> None:
    """What an incident leaves: so many jobs that are `due`, `held` or `dead`."""
    history(system, finished=1, future=1, dead=count if state == "dead" else 1)
    if state != "dead":
        waiting = tasks.noop.enqueue(n=0)
        if state == "held":
            Job.objects.filter(pk=waiting.pk).update(stage="held", limit_key="tenants:busy")
        clone(waiting, count, over=timedelta(hours=1))
        settle()


def other_name(system: System, count: int) -> None:
    clone(enqueue("bench.unknown", {"n": 0}), count, over=timedelta(hours=1))
    settle()


def other_queue(system: System, count: int) -> None:
    clone(tasks.noop.using(queue="other").enqueue(n=0), count, over=timedelta(hours=1))
    settle()


def stored_schedules(system: System, count: int) -> None:
    tasks.noop.schedule("tenant", every=timedelta(days=20), payload={"n": 0})
    clone(Schedule.objects.get(), count, over=HISTORY)
    settle()


def copy_step_to_every_job() -> None:
    steps, columns = Step._meta.db_table, "name, use, kind, started_at, until"
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {steps} (job_id, {columns}) SELECT job.id, step.* "
            f"FROM {Job._meta.db_table} job, (SELECT {columns} FROM {steps}) step "
            "ON CONFLICT DO NOTHING"
        )


def open_batches(original: Batch, count: int) -> None:
    """Each with a copy of the one member that `original` has."""
    clone(original, count, over=HISTORY)
    clone(original.jobs.get(), count, over=HISTORY)
    numbered = "(SELECT id, row_number() OVER () AS n FROM {})".format
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {Job._meta.db_table} job SET batch_id = batch.id"
            f" FROM {numbered(Job._meta.db_table)} member"
            f" JOIN {numbered(Batch._meta.db_table)} batch USING (n) WHERE job.id = member.id"
        )
    settle()


def clone(original: models.Model, count: int, over: timedelta) -> None:
    """Make `count` rows of one, with their dates spread back over a period."""
    meta, quote = original._meta, connection.ops.quote_name
    fields = [
        field
        for field in meta.concrete_fields
        if not isinstance(field, models.AutoField) and not field.generated
    ]
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {meta.db_table} ({', '.join(quote(field.column) for field in fields)})"
            f" SELECT {', '.join(map(_copy_of, fields))}"
            f" FROM {meta.db_table} AS original, generate_series(1, %(count)s - 1) AS copy"
            f" WHERE original.{quote(meta.pk.column)} = %(pk)s",
            {"count": count, "step": over / count, "pk": original.pk},
        )
        expect(cursor.rowcount + 1, count, "rows")


def _copy_of(field: models.Field) -> str:
    column = f"original.{connection.ops.quote_name(field.column)}"
    if isinstance(field, models.DateTimeField):
        return f"{column} - {AGE}"
    if field.primary_key:
        return ORDERED_UUID
    if field.model is Schedule and field.name == "name":
        return f"{column} || copy"
    return column


def settle() -> None:
    """Do now the upkeep that the fill would otherwise bring on in the middle of a measurement."""
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")
