"""The migration runs beside replicas, and may be interrupted anywhere."""

import threading
from io import StringIO
from types import SimpleNamespace

import pytest
from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from django_zmsched.migrations import _blockers, _online
from django_zmsched.models import Batch, Job, Replica
from tests.app import tasks
from tests.support.rows import sql
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until

# Unmigrating by a fake leaves both content types.
pytestmark = pytest.mark.filterwarnings("ignore:Could not rename content type")


class Interrupted(Exception):
    pass


def migrate(*target):
    call_command("migrate", "django_zmsched", *target, verbosity=0)


def schema():
    look = connection.introspection
    with connection.cursor() as cursor:
        return {
            table: (
                [each.name for each in look.get_table_description(cursor, table)],
                look.get_constraints(cursor, table),
            )
            for table in look.table_names(cursor)
            if table.startswith("django_zmsched")
        }


@pytest.fixture
def whole(transactional_db):
    """The schema as it should end. The test begins with that of release 1.0."""
    expected = schema()
    migrate("0001")
    yield expected
    migrate()


def have_a_replica():
    """Make it an upgrade, and not a first install."""
    now = timezone.now()
    Replica.objects.create(name="old", started_at=now, beat_at=now, expires_at=now)


def hold_a_snapshot():
    sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    sql("SET LOCAL application_name = 'report'")
    return sql("SELECT pg_backend_pid(), 's3cret'")[0][0]


@pytest.mark.slow
def test_it_can_be_interrupted_after_each_statement(whole):
    seen = set()

    def interrupt(execute, statement, *rest):
        result = execute(statement, *rest)
        if (text := str(statement)).startswith(("ALTER", "CREATE")) and text not in seen:
            seen.add(text)
            raise Interrupted
        return result

    for _ in range(100):
        try:
            with connection.execute_wrapper(interrupt):
                migrate()
            break
        except Interrupted:
            continue
    assert len(seen) > 30 and schema() == whole


@pytest.mark.only("postgresql")
def test_an_index_that_was_left_invalid_is_built_again_and_no_other(whole):
    migrate(), have_a_replica()
    call_command("migrate", "django_zmsched", "0001", fake=True, verbosity=0)
    sql("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'zmsched_job_awaited'::regclass")
    built = []

    def note(execute, statement, *rest):
        built.extend(str(statement).split()[:4] * str(statement).startswith("CREATE"))
        return execute(statement, *rest)

    with connection.execute_wrapper(note):
        migrate()
    assert built == ["CREATE", "INDEX", "CONCURRENTLY", '"zmsched_job_awaited"']
    assert not sql("SELECT 1 FROM pg_index WHERE NOT indisvalid")


@pytest.mark.only("postgresql")
def test_a_build_that_outlived_its_client_is_waited_for(whole, monkeypatch):
    migrate()
    call_command("migrate", "django_zmsched", "0001", fake=True, verbosity=0)
    sql("DROP INDEX zmsched_job_awaited")
    paused = threading.Event()
    monkeypatch.setattr(_online, "time", SimpleNamespace(sleep=lambda _: paused.set()))
    table, index = Job._meta.db_table, "SELECT to_regclass('zmsched_job_awaited')::oid"
    build = f'CREATE INDEX CONCURRENTLY "zmsched_job_awaited" ON {table} (awaited_at)'
    with uncommitted(lambda: sql(f"LOCK TABLE {table} IN ROW EXCLUSIVE MODE")):
        orphan = in_thread(sql, build)
        begun = until(lambda: sql(index)[0][0])
        migration = in_thread(migrate)
        assert paused.wait(30)
    orphan.result(60), migration.result(60)
    assert sql(index) == [(begun,)]
    migrate("0001")  # That index lacks its condition.


@pytest.mark.only("postgresql")
def test_a_first_install_waits_for_no_unrelated_query(whole):
    migrate("zero")
    with uncommitted(hold_a_snapshot):
        in_thread(migrate).result(30)
    assert schema() == whole


@pytest.mark.only("postgresql")
def test_an_upgrade_says_whom_it_waits_for_and_leaves_even_an_empty_table_free(
    whole, caplog, monkeypatch
):
    monkeypatch.setattr(_blockers, "_QUIET", 0.05)
    migrate(), have_a_replica(), migrate("0003")
    with uncommitted(hold_a_snapshot) as pid:
        migration = in_thread(migrate)
        until(lambda: f"waits for the transaction of pid {pid}, role" in caplog.text)
        assert 'application "report"' in caplog.text and "s3cret" not in caplog.text
        assert in_thread(tasks.record.enqueue, "a").result(20) and not migration.done()
    migration.result(60)
    assert schema() == whole


@pytest.mark.only("postgresql")
def test_a_table_that_fills_just_before_its_lock_is_indexed_concurrently(whole):
    migrate("0003")
    sql(f"TRUNCATE {Job._meta.db_table}, {Replica._meta.db_table}")
    statements = []

    def fill(execute, statement, *rest):
        if "IN SHARE MODE" in str(statement) and not Job.objects.exists():
            in_thread(tasks.record.enqueue, "a").result(20)
        statements.append(str(statement))
        return execute(statement, *rest)

    with connection.execute_wrapper(fill):
        migrate()
    assert 'CREATE INDEX CONCURRENTLY "zmsched_job_kept"' in " ".join(statements)


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("held", [Job, Batch])
def test_nobody_queues_behind_it_while_it_waits_for_a_transaction(whole, held, caplog, monkeypatch):
    monkeypatch.setattr(_online, "_PAUSE", 0.05)
    monkeypatch.setattr(_blockers, "_QUIET", 0.05)
    with uncommitted(held.objects.count):
        migration = in_thread(migrate)
        if connection.vendor == "postgresql":
            until(lambda: f"of {held._meta.db_table} waits for the transaction" in caplog.text)
        until(lambda: f"A transaction holds {held._meta.db_table}" in caplog.text)
        assert in_thread(lambda: Job.objects.count() + Batch.objects.count()).result(20) == 0
        assert not migration.done()
    migration.result(60)
    assert schema() == whole


def test_its_sql_can_be_shown(transactional_db):
    call_command("sqlmigrate", "django_zmsched", "0002", stdout=(shown := StringIO()))
    for name in ("claim_id", "django_zmsched_step", "zmsched_inbox_key", "zmsched_job_awaited"):
        assert name in shown.getvalue()
