"""How long the migration of a large table keeps release 1.0 from enqueueing and claiming."""

import pickle
import time
import uuid

from django.db import connection

from django_zmsched.models import Job, Replica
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
    """Copies of two rows that release 1.0 wrote: half are done, and half wait for a date."""
    succeed(old.call("callers", "leave_two_jobs"))
    with connection.cursor() as cursor:
        described = connection.introspection.get_table_description(cursor, TABLE)
    columns = ", ".join(connection.ops.quote_name(c.name) for c in described if c.name != "id")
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


def _lock_as_a_writer():
    sql(f"UPDATE {TABLE} SET priority = 0 WHERE id = %s", uuid.uuid4().hex)


def _migrate_behind_a_transaction(new):
    with uncommitted(_lock_as_a_writer):
        migration = new.manage("migrate")
        until(lambda: "django_zmsched.0002" in migration.output, 50, lambda: migration.output)
        time.sleep(HELD_FOR)
        assert migration.alive, migration.output
    return migration


def _interrupt_an_index(migration):
    building = "SELECT 1 FROM pg_stat_progress_create_index WHERE relid = %s::regclass"
    until(lambda: sql(building, TABLE), 60, lambda: migration.output)
    migration.kill()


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
    if connection.vendor == "sqlite":  # There a long transaction stops everybody by itself.
        migration = new.manage("migrate")
    else:
        migration = _migrate_behind_a_transaction(new)
    if connection.vendor == "postgresql":
        _interrupt_an_index(migration)
        migration = new.manage("migrate")
    succeed(migration, 600)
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
    checks = {"the replicas lived through it": [each for each in statuses if each]}
    if connection.vendor == "postgresql":
        checks |= {
            "no enqueue failed": errors,
            f"no job took over {BOUND} s from its enqueue to its run": [start] * (start > BOUND),
            "each index is valid": sql("SELECT indexrelid FROM pg_index WHERE NOT indisvalid"),
        }
    return judge(checks)
