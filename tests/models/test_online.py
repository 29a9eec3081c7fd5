"""The migration runs beside replicas, and may be interrupted anywhere."""

import threading
from io import StringIO
from types import SimpleNamespace

import pytest
from django.core.management import call_command
from django.db import connection

from django_zmsched.migrations import _online
from django_zmsched.models import Batch, Job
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
    migrate()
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


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("held", [Job, Batch])
def test_nobody_queues_behind_it_while_it_waits_for_a_transaction(whole, held, caplog, monkeypatch):
    monkeypatch.setattr(_online, "_PAUSE", 0.05)
    with uncommitted(held.objects.count):
        migration = in_thread(migrate)
        until(lambda: f"A transaction holds {held._meta.db_table}" in caplog.text)
        assert in_thread(lambda: Job.objects.count() + Batch.objects.count()).result(20) == 0
        assert not migration.done()
    migration.result(60)
    assert schema() == whole


def test_its_sql_can_be_shown(transactional_db):
    call_command("sqlmigrate", "django_zmsched", "0002", stdout=(shown := StringIO()))
    for name in ("claim_id", "django_zmsched_step", "zmsched_inbox_key", "zmsched_job_awaited"):
        assert name in shown.getvalue()
