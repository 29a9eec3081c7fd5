"""Databases that go away, and the set-ups that stand between Django and them."""

import os
from urllib.parse import urlsplit

import pytest
from django.core import checks
from django.db import connection, connections

from django_zmsched import enqueue_many
from django_zmsched.models import Job, Replica, Run
from tests.app import tasks
from tests.app.models import Effect
from tests.support.databases import from_url
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, Postgres
from tests.support.waiting import until
from tests.system.test_crashes import events
from tests.system.test_replicas import TICKING, assert_each_started_once, marks, more_ticks

servers = pytest.mark.only("postgresql", "mysql")
postgres = pytest.mark.only("postgresql")


@pytest.fixture
def proxy(fleet):
    with Proxy(int(fleet.database["PORT"])) as between:
        options = {"sslmode": "disable"} if connection.vendor == "postgresql" else {}
        fleet.database = {**fleet.database, "PORT": between.port, "OPTIONS": options}
        yield between
        fleet.close()


def works():
    return tasks.record.enqueue("probe").wait(30).state == "done"


@servers
def test_a_result_is_written_after_an_outage_and_the_handler_not_run_again(fleet, proxy, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    replicas = [fleet.start(zmsched=TICKING) for _ in range(2)]
    until(lambda: marks(tmp_path, "started") and Replica.objects.count() == 2)
    proxy.refuse(), proxy.cut()
    (tmp_path / "go").touch()
    local_runs = replicas[0].output.count("local ran")
    expiry = max(Replica.objects.values_list("expires_at", flat=True))
    until(lambda: (expiry.now(expiry.tzinfo) - expiry).total_seconds() > 0.5)
    assert replicas[0].output.count("local ran") > local_runs
    proxy.refuse(False)
    assert (sent.wait(30).attempts, events(sent), len(marks(tmp_path, "started"))) == (1, [], 1)
    more_ticks(1)
    assert [each.output.count("The database is unavailable") for each in replicas] == [1, 1]
    assert_each_started_once()


@postgres
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.slow
def test_a_connection_cut_at_claim_renewal_finish_and_firing(fleet, proxy, tmp_path, after):
    fleet.start(zmsched=TICKING)
    (tmp_path / "go").touch()
    assert works()
    statements = [
        b"EXECUTE zmsched_claimed",
        b'UPDATE "django_zmsched_replica"',
        b"EXECUTE zmsched_done",
    ]
    for turn, statement in enumerate([*statements, b"COMMIT", b"COMMIT"], 1):
        cut = proxy.cut_on(statement, after=after)
        sent = tasks.gated.enqueue(str(tmp_path))
        assert cut.wait(30) and sent.wait(30).attempts == 1
        assert len(marks(tmp_path, "started")) == turn
    more_ticks(2)
    assert_each_started_once()
    assert Run.objects.filter(finished_at=None).count() <= 1


@servers
@pytest.mark.slow
def test_a_connection_that_goes_silent_is_replaced_before_the_lease_ends(fleet, proxy, tmp_path):
    sent = tasks.gated.enqueue(str(tmp_path))
    fleet.start(zmsched={"LEASE": 6})
    until(lambda: marks(tmp_path, "started"))
    expiry = Replica.objects.get().expires_at
    proxy.stall()
    stalled_at = expiry.now(expiry.tzinfo)
    revived = until(lambda: Replica.objects.filter(beat_at__gt=stalled_at).first())
    assert revived.beat_at < expiry
    (tmp_path / "go").touch()
    assert (sent.wait(30).attempts, events(sent)) == (1, []) and works()


@servers
def test_it_waits_for_a_database_that_is_not_up_yet(fleet, proxy):
    proxy.refuse()
    process = fleet.start(zmsched=TICKING)
    process.says("Waiting for the database"), process.says("local ran")
    proxy.refuse(False)
    assert works()
    proxy.refuse(), proxy.cut()
    assert process.stop() == 0 and "will lapse within a lease" in process.output


@postgres
@pytest.mark.slow
def test_a_connection_left_on_a_server_that_takes_no_writes_is_made_anew(fleet, tmp_path):
    """Connections opened before the flag is removed are read-only for as long as they live."""
    (flag := tmp_path / "standby").touch()
    prelude = f"""
import os
from django.db.backends.signals import connection_created
def demote(connection, **kwargs):
    if os.path.exists({str(flag)!r}):
        connection.cursor().execute("SET default_transaction_read_only = on")
connection_created.connect(demote)
"""
    process = fleet.start(prelude=prelude, zmsched=TICKING)
    process.says("read-only transaction")
    flag.unlink()
    assert works()
    more_ticks(1)


@postgres
@pytest.mark.slow
def test_a_real_restart_of_the_server(fleet, require, tmp_path):
    require(Postgres.installed(), "PostgreSQL")
    with Postgres() as server:
        fleet.database = from_url(server.url)

        def shell(code):
            return fleet.manage("shell", "-v0", "-c", f"from tests.app.tasks import *; {code}")

        assert fleet.manage("migrate").wait() == 0
        process = fleet.start()
        assert shell(f"gated.using(dedupe_key='k').enqueue({str(tmp_path)!r})").wait() == 0
        until(lambda: marks(tmp_path, "started"))
        server.crash()
        (tmp_path / "go").touch()
        process.says("The database is unavailable")
        server.start()
        assert shell("assert gated.find('k').wait(30).attempts == 1").wait() == 0
        assert len(marks(tmp_path, "started")) == 1 and process.stop() == 0


def exercise(fleet, **options):
    process = fleet.start(zmsched=TICKING, **options)
    enqueue_many(t.prepare("job") for t in [tasks.record, tasks.record_atomic] for _ in range(100))
    until(lambda: Job.objects.filter(state="done", attempts=1).count() == 200, timeout=60)
    more_ticks(1)
    assert works() and process.stop() == 0
    assert Effect.objects.filter(key="job").count() == 200
    assert "Traceback" not in process.output and "unavailable" not in process.output


@postgres
def test_through_pgbouncer_in_transaction_mode(fleet, require):
    require(PgBouncer.installed(), "PgBouncer")
    url = urlsplit(os.environ["TEST_DATABASE_URL"])
    with PgBouncer(url.geturl()) as bouncer:
        exercise(fleet, database={**fleet.database, "HOST": "127.0.0.1", "PORT": bouncer.port})


@postgres
@pytest.mark.parametrize(
    "options",
    [{"pool": True}, {"server_side_binding": True}, {"isolation_level": 3}],
    ids=["pool", "server-side binding", "repeatable read"],
)
@pytest.mark.slow
def test_with_database_options(fleet, options):
    exercise(fleet, database={**fleet.database, "OPTIONS": options, "ATOMIC_REQUESTS": True})


@pytest.mark.only("mysql")
def test_with_mysqls_repeatable_read(fleet):
    exercise(fleet, database={**fleet.database, "OPTIONS": {"isolation_level": "repeatable read"}})


@postgres
def test_with_psycopg2(fleet):
    exercise(fleet, prelude="import sys; sys.modules['psycopg'] = None")


@postgres
def test_neither_heartbeat_nor_schedule_waits_for_a_pool_slot(fleet, tmp_path):
    enqueue_many(tasks.gated_atomic.prepare(str(tmp_path)) for _ in range(8))
    process = fleet.start(zmsched=TICKING, database={**fleet.database, "OPTIONS": {"pool": True}})
    process.says("has 4 connections for 8 job slots")
    until(lambda: len(marks(tmp_path, "started")) == 4)
    expiry = Replica.objects.get().expires_at
    until(lambda: Replica.objects.get().beat_at > expiry)
    more_ticks(1)
    (tmp_path / "go").touch()
    until(lambda: Job.objects.filter(state="done", history_json=None).count() == 8)


@postgres
def test_under_repeatable_read_progress_does_not_break_the_marker(fleet, tmp_path):
    sent = tasks.reports_progress.enqueue(str(tmp_path))
    fleet.start(database={**fleet.database, "OPTIONS": {"isolation_level": 3}})
    until(lambda: Job.objects.get().progress)
    (tmp_path / "go").touch()
    assert (sent.wait(30).attempts, events(sent)) == (1, [])


class Router:
    """Sends every write to `queue`, and every read to a copy that has none of the tables."""

    def db_for_read(self, model, **hints):
        return "copy"

    def db_for_write(self, model, **hints):
        return "queue"


@pytest.mark.slow
def test_a_router_with_a_second_alias_and_a_lagging_copy(fleet, tmp_path):
    empty = from_url(f"sqlite://{tmp_path}/empty.sqlite3")
    routed = {
        "DATABASES": {"default": empty, "copy": empty, "queue": fleet.database},
        "DATABASE_ROUTERS": ["tests.system.test_outages.Router"],
    }
    exercise(fleet, **routed)
    code = """
from tests.app.tasks import record
sent = record.using(dedupe_key="k", delay=60).enqueue("a")
assert not record.using(dedupe_key="k").enqueue("a").created and record.find("k") == sent
assert record.move("k", due_at=sent.due_at) and sent.cancel() and sent.wait(0).progress is None
record.schedule("t", every=60, payload={"key": "a"})
assert record.unschedule("t")
"""
    assert fleet.manage("shell", "-c", code, **routed).wait() == 0


class Splitting:
    def db_for_write(self, model, **hints):
        return "default" if model is Job else "other"


class Forbidding:
    def allow_migrate(self, db, app_label, **hints):
        return False


def errors():
    return [each.id for each in checks.run_checks(tags=["zmsched"])]


@pytest.mark.parametrize("router", [Splitting, Forbidding])
def test_check_refuses_routers_that_cannot_work(settings, router):
    settings.DATABASE_ROUTERS = [router()]
    assert errors() == ["zmsched.E003"]


def test_check_warns_of_atomic_requests_on_sqlite(monkeypatch):
    monkeypatch.setitem(connections["default"].settings_dict, "ATOMIC_REQUESTS", True)
    assert errors() == ["zmsched.W004"]
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"transaction_mode": "IMMEDIATE"})
    assert errors() == []


def test_check_refuses_autocommit_off(monkeypatch):
    monkeypatch.setitem(connections["default"].settings_dict, "AUTOCOMMIT", False)
    assert errors() == ["zmsched.E005"]


@pytest.mark.parametrize(("zone", "refused"), [("Europe/Berlin", True), ("Asia/Tokyo", False)])
def test_a_database_that_stores_ambiguous_wall_times_is_refused(fleet, zone, refused):
    process = fleet.manage("check", database={**fleet.database, "TIME_ZONE": zone})
    assert process.wait() == (refused and connection.vendor != "postgresql")
    assert ("zmsched.E006" in process.output) == bool(process.wait())
