"""How long the migration of a large table keeps the last release from enqueueing and claiming."""

import pickle
import time
import uuid

from django.apps import apps
from django.db import connection

from django_zmsched.models import Batch, Job, Replica
from tests.app.models import Effect
from tests.chaos.load import persist
from tests.chaos.storm import judge
from tests.support.rows import sql
from tests.support.threads import uncommitted
from tests.support.waiting import until

from .releases import succeed

#: Seconds. The bound is promised on PostgreSQL alone.
BOUND, HELD_FOR = 1, 5
TABLE = Job._meta.db_table
#: An id for the copy number `n`.
_IDS = {
    "postgresql": "md5(n::text)::uuid",
    "mysql": "replace(uuid(), '-', '')",
    "sqlite": "lower(hex(randomblob(16)))",
}


def _fill(old, count):
    """Copies of two rows that the last release wrote: half are done, and half wait for a date."""
    succeed(old.call("callers", "leave_two_jobs"))
    columns = ", ".join(connection.ops.quote_name(each) for each in _columns(TABLE) if each != "id")
    sql(f"CREATE TABLE pattern AS SELECT {columns} FROM {TABLE}")
    sql("CREATE TABLE numbers (k integer)")
    sql("INSERT INTO numbers VALUES " + ", ".join(f"({k})" for k in range(1000)))
    number = "(a.k * 1000 + b.k) * 2 + CASE state WHEN 'done' THEN 1 ELSE 0 END"
    sql(
        f"INSERT INTO {TABLE} (id, {columns}) SELECT {_IDS[connection.vendor]}, {columns} FROM "
        f"(SELECT {number} AS n, pattern.* FROM pattern, numbers a, numbers b "
        f"WHERE a.k < {count // 2000}) copies"
    )
    if connection.vendor == "postgresql":
        sql(f"ANALYZE {TABLE}"), sql("CHECKPOINT")


def _held_by_a_writer(model):
    table = model._meta.db_table
    return uncommitted(lambda: sql(f"UPDATE {table} SET name = '' WHERE id = %s", uuid.uuid4().hex))


def _await_a_try(migration, model):
    says = f"A transaction holds {model._meta.db_table}."
    until(lambda: says in migration.output, 50, lambda: migration.output)


def _interrupt_behind_transactions(new):
    """The migration waits at its first table, and is killed while it waits at a later one."""
    with _held_by_a_writer(Batch):
        with _held_by_a_writer(Job):
            _await_a_try(migration := new.manage("migrate"), Job)
            time.sleep(HELD_FOR)
            assert migration.alive, migration.output
        _await_a_try(migration, Batch)
        migration.kill()


def _missing_columns():
    for model in apps.get_app_config("django_zmsched").get_models():
        table, fields = model._meta.db_table, model._meta.concrete_fields
        yield from {each.column for each in fields}.difference(_columns(table))


def _columns(table):
    with connection.cursor() as cursor:
        return [c.name for c in connection.introspection.get_table_description(cursor, table)]


def _await_probes(count):
    target = persist(Effect.objects.count) + count
    until(lambda: persist(Effect.objects.count) >= target, 120)


def run(options, old, new, folder):
    succeed(old.manage("migrate"))
    _fill(old, options.jobs)
    count = Job.objects.count()
    replicas = [old.start("--no-schedules") for _ in range(2)]
    until(lambda: persist(Replica.objects.count) >= len(replicas), 60)
    caller = old.call("callers", "probe", str(record := folder / "probes"))
    _await_probes(20)
    warm = time.time()
    _await_probes(150)

    began = time.time()
    if connection.vendor != "sqlite":  # There a long transaction stops everybody by itself.
        _interrupt_behind_transactions(new)
    succeed(new.manage("migrate"), 600)
    ended = time.time()
    _await_probes(50)
    assert caller.stop() == 0, caller.output
    calls, errors = pickle.loads(record.read_bytes())
    until(lambda: persist(Effect.objects.values("key").distinct().count) == len(calls), 120)
    statuses = [each.stop() for each in replicas]

    ran = dict(Effect.objects.values_list("key", "at"))

    def longest(start, end):
        """Of an enqueue, and from its call until its handler ran."""
        within = {key: call for key, call in calls.items() if start <= call[0] < end}
        return (
            max(returned - called for called, returned in within.values()),
            max(ran[key] - called for key, (called, _) in within.items()),
        )

    print(f"\nMigration on {connection.display_name}, {count:,} jobs, {ended - began:.0f} s")
    for when, span in {"Before:": (warm, began), "During:": (began, ended)}.items():
        enqueue, start = longest(*span)
        print(f"{when:10} {enqueue:.2f} s at worst to enqueue, {start:.2f} s until the job ran")
    print(f"Enqueues:  {len(calls):,}, and {len(errors)} that failed {sorted(set(errors)) or ''}")
    checks = {
        "the replicas lived through it": [each for each in statuses if each],
        "each column is there": [*_missing_columns()],
    }
    if connection.vendor == "postgresql":
        checks |= {
            "no enqueue failed": errors,
            f"no job took over {BOUND} s from its enqueue to its run": [start] * (start > BOUND),
        }
    return judge(checks)
