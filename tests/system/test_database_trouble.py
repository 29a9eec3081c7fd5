"""Trouble with the database is not the job's failure, and we never make it worse."""

import os
from contextlib import contextmanager
from datetime import timedelta

import psycopg
import pytest
from django.core.management import call_command
from django.db import connection
from django.utils.timezone import now

from django_zmsched import enqueue_many
from django_zmsched.models import Job, Replica, Run
from tests.app import tasks
from tests.app.models import Effect
from tests.support.rows import sql
from tests.support.servers import PgBouncer
from tests.support.threads import uncommitted
from tests.support.waiting import until
from tests.system.test_crashes import events
from tests.system.test_replicas import TICKING, assert_each_started_once, marks, more_ticks

pytestmark = pytest.mark.only("postgresql")
once = tasks.record_atomic.using(attempts=1)


def sessions(condition="true"):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    return [
        pid for (pid,) in sql(f"SELECT pid FROM pg_stat_activity WHERE {others} AND {condition}")
    ]


def all_are_done(count):
    until(lambda: Job.objects.exclude(finished_at=None).count() == count, timeout=90)
    assert set(Job.objects.values_list("state", "attempts")) == {("done", 1)}


@contextmanager
def setting(name, value):
    """For connections that are opened from now on."""
    database = connection.settings_dict["NAME"]
    sql(f"ALTER DATABASE {database} SET {name} = {value}")
    try:
        yield
    finally:
        sql(f"ALTER DATABASE {database} RESET {name}")


@pytest.fixture
def role(fleet):
    """One whose connections can be counted and limited."""
    name = f"few_{os.getpid()}"
    sql(f"CREATE ROLE {name} LOGIN IN ROLE {connection.settings_dict['USER']}")
    yield name
    fleet.kill()
    sql(f"DROP ROLE {name}")


def start_with_its_loops_connected(fleet, role):
    """Returns the replica, and the sessions of the five loops that stay connected."""
    replica = fleet.start("--no-schedules", database={**fleet.database, "USER": role})
    # The loop for results connects for its first one. This job needs no connection of its own.
    assert tasks.smiles.enqueue().wait(30).state == "done"
    Job.objects.all().delete()
    until(lambda: sessions(f"usename = '{role}' AND query LIKE 'LISTEN%'"))
    # Pruning has a sixth, but only during its first pass.
    return replica, until(lambda: len(found := sessions(f"usename = '{role}'")) == 5 and found)


def test_at_the_connection_limit_jobs_wait_and_spend_nothing(fleet, role):
    replica, _ = start_with_its_loops_connected(fleet, role)
    sql(f"ALTER ROLE {role} CONNECTION LIMIT 1")
    enqueue_many(once.prepare("a") for _ in range(40))
    replica.says("Handlers are waiting for a database connection")
    sql(f"ALTER ROLE {role} CONNECTION LIMIT 7")
    all_are_done(40)
    assert max(Job.objects.values_list("token", flat=True)) < 40


def test_idle_slots_give_their_connections_to_a_loop_that_has_none(fleet, role):
    mine = f"usename = '{role}'"
    _, loops = start_with_its_loops_connected(fleet, role)
    enqueue_many(once.prepare("a") for _ in range(40))
    all_are_done(40)
    [listener] = sessions(f"{mine} AND query LIKE '%LISTEN%'")
    slots = set(sessions(mine)) - set(loops)
    sql(f"ALTER ROLE {role} CONNECTION LIMIT {len(loops) + len(slots) - 1}")
    sql(f"SELECT pg_terminate_backend({listener})")
    until(lambda: not slots & set(sessions(mine)))
    assert slots and until(lambda: set(sessions("query LIKE '%LISTEN%'")) - {listener})


@pytest.mark.parametrize(
    "prelude", ["", "import sys; sys.modules['psycopg'] = None"], ids=["3", "2"]
)
@pytest.mark.slow
def test_a_locked_table_does_not_pile_up_connections(fleet, prelude):
    fleet.start(prelude=prelude)
    assert tasks.record.enqueue("a").wait(30).state == "done"
    seen, most = set(), 0
    with uncommitted(lambda: sql(f"LOCK {Job._meta.db_table}")):

        def has_given_up_often():
            nonlocal most
            seen.update(waiting := sessions("wait_event_type = 'Lock'"))
            most = max(most, len(waiting))
            return len(seen) >= 10

        until(has_given_up_often)
    assert most <= 4 and tasks.record.enqueue("a").wait(30).state == "done"


@pytest.mark.parametrize("fault", ["closed", "read-only"])
@pytest.mark.slow
def test_a_pool_of_bad_connections_costs_no_attempt(fleet, fault):
    """Jobs' connections go bad while they wait in the pool."""
    prelude = f"""
import django; django.setup()
from django.db import connection
connection.pool.open(wait=True)
for each in [connection.pool.getconn() for _ in range(8)]:
    each.execute("SET application_name = pooled")
    each.execute("SET default_transaction_read_only = {fault == "read-only"}")
    connection.pool.putconn(each)
"""
    database = {**fleet.database, "OPTIONS": {"pool": {"min_size": 8}}}
    fleet.start(database=database, prelude=prelude).says("Queues:")
    for pid in sessions("application_name = 'pooled'") if fault == "closed" else ():
        sql("SELECT pg_terminate_backend(%s, 5000)", pid)
    enqueue_many(t.prepare("a") for t in [once, tasks.record.using(attempts=1)] for _ in range(8))
    all_are_done(16)


def test_no_listen_is_left_on_a_poolers_connections(fleet, require):
    require(PgBouncer.installed(), "PgBouncer")
    with PgBouncer(os.environ["TEST_DATABASE_URL"]) as bouncer:
        pooled = {**fleet.database, "PORT": bouncer.port}
        fleet.start(database=pooled).says("behind a pooler")
        url = f"{bouncer.url.rpartition('/')[0]}/{pooled['NAME']}"
        clients = [psycopg.connect(url) for _ in sessions()]
        assert not any(c.execute("SELECT pg_listening_channels()").fetchall() for c in clients)
        [client.close() for client in clients], fleet.kill()

        slow = {"LISTEN": "direct", "POLL_INTERVAL": 3600, "LEASE": 3600}
        fleet.start(zmsched=slow, DATABASES={"default": pooled, "direct": fleet.database})
        for _ in range(3):
            assert tasks.record.enqueue("a").wait(30).state == "done"
        fleet.kill()


def test_listening_can_be_turned_off(fleet):
    fleet.start(zmsched={"LISTEN": False})
    assert tasks.record.enqueue("a").wait(30).state == "done"
    assert sessions() and not sessions("query LIKE 'LISTEN%'")


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
@pytest.mark.slow
def test_a_strict_default_isolation_reaches_no_loop_and_spends_no_attempt(fleet, level):
    enqueue_many(once.prepare("a") for _ in range(300))
    check = f"""
    CREATE FUNCTION strict_claim() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF current_setting('transaction_isolation') <> 'read committed' THEN
            RAISE division_by_zero;
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER strict_claim BEFORE UPDATE ON {Job._meta.db_table} FOR EACH ROW
        WHEN (NEW.state = 'running') EXECUTE FUNCTION strict_claim()"""
    sql(check)
    try:
        with setting("default_transaction_isolation", f"'{level}'"):
            replicas = [fleet.start(zmsched=TICKING) for _ in range(2)]
            all_are_done(300), more_ticks(1)
    finally:
        fleet.kill(), sql("DROP FUNCTION strict_claim CASCADE")
    assert Effect.objects.filter(key="a").count() == 300
    assert not any("unavailable" in each.output or "Traceback" in each.output for each in replicas)


@pytest.fixture
def step(fleet):
    """Sets how far ahead the database's clock is, as the replicas see it."""
    sql("CREATE SCHEMA stepped; CREATE TABLE stepped.step AS SELECT interval '0' AS ahead")
    for function in ("clock_timestamp", "statement_timestamp"):
        body = f"SELECT pg_catalog.{function}() + ahead FROM stepped.step"
        sql(f"CREATE FUNCTION stepped.{function}() RETURNS timestamptz LANGUAGE sql AS '{body}'")
    with setting("search_path", "public, stepped, pg_catalog"):
        yield lambda seconds: sql("UPDATE stepped.step SET ahead = %s", timedelta(seconds=seconds))
    fleet.kill(), sql("DROP SCHEMA stepped CASCADE")


def test_when_the_clock_steps_ahead_nobody_is_taken_for_dead(fleet, step, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    slow = fleet.start(zmsched={"LEASE": 15, "POLL_INTERVAL": 2})
    until(lambda: marks(tmp_path, "started"))
    quick = fleet.start(zmsched={"LEASE": 3})
    until(lambda: Replica.objects.count() == 2)
    step(120)
    until(lambda: Replica.objects.filter(beat_at__gt=now() + timedelta(seconds=60)).count() == 2)
    assert events(sent) == [] and "No heartbeat" not in slow.output + quick.output


@pytest.mark.slow
def test_when_it_steps_back_schedules_go_on_and_the_dead_are_found(fleet, step, tmp_path, capsys):
    sent = tasks.gated.enqueue(str(tmp_path))
    doomed = fleet.start("--no-schedules")
    until(lambda: marks(tmp_path, "started"))
    fleet.start(zmsched=TICKING), more_ticks(1)
    step(3600)
    ahead = now() + timedelta(minutes=30)
    until(lambda: Run.objects.filter(outcome="done", scheduled_for__gt=ahead).exists())
    until(lambda: Replica.objects.filter(beat_at__gt=ahead).count() == 2)
    doomed.kill(), step(0)

    more_ticks(4), assert_each_started_once()
    until(lambda: events(sent) == ["lost"])
    call_command("zmsched", "status")
    assert "The database's clock has gone back" in capsys.readouterr().out
