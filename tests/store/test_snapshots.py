"""Who is reported as holding vacuum back, on real servers."""

import io
import json
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection, connections, transaction
from prometheus_client.parser import text_string_to_metric_families

from django_zmsched.models import Replica, Sample
from django_zmsched.reports.snapshots import describe, facts
from django_zmsched.runtime.meter import Meter
from django_zmsched.runtime.monitoring import metrics
from django_zmsched.store import db, snapshots
from django_zmsched.store.snapshots import oldest
from django_zmsched.store.vendors.base import Hold, Landmark, SnapshotHolder
from tests.support import scenes
from tests.support.databases import from_url
from tests.support.servers import HOST, USER, MariaDB, Postgres, Standby
from tests.support.threads import in_thread
from tests.support.waiting import until

postgres, mysql = pytest.mark.only("postgresql"), pytest.mark.only("mysql")
READ = ("BEGIN ISOLATION LEVEL REPEATABLE READ", f"SELECT '{scenes.SECRET}'")
WRITE = ("BEGIN", "SELECT txid_current()")
READ_VIEW = (
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "START TRANSACTION WITH CONSISTENT SNAPSHOT",
)


def run(on, *statements):
    """Returns the first value that the last statement selects."""
    with on.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return next(iter(cursor.fetchone() or ()), None) if cursor.description else None


def connect(**changes):
    other = connections["default"].copy()
    other.settings_dict.update(changes)
    other.inc_thread_sharing()
    return closing(other)


@contextmanager
def ours_is(**changes):
    """Our code connects as another user, or to another server."""
    own = connections["default"]
    with connect(**changes) as connections["default"]:
        try:
            yield
        finally:
            connections["default"] = own


def sample(minutes_ago):
    """A sample whose minute ended so long ago."""
    Sample.objects.create(minute=db.now() - timedelta(minutes=minutes_ago + 1), replica="web-1")


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(snapshots, "OLD", timedelta(0))


@pytest.fixture
def session(transactional_db):
    with ExitStack() as stack:

        def start(*statements, **changes):
            other = stack.enter_context(connect(**changes))
            who = "pg_backend_pid()" if other.vendor == "postgresql" else "CONNECTION_ID()"
            other.pid = run(other, f"SELECT {who}")
            run(other, *statements)
            return other

        yield start


class Primary(Postgres):
    def _command(self):
        return [*super()._command(), "--max_prepared_transactions=1", "--autovacuum=off"]


@pytest.fixture(scope="module")
def own_server(require):
    """A server of its own, since what these tests hold would show in every other's database."""
    require(Postgres.installed(), "PostgreSQL")
    with Primary() as server:
        yield server


@pytest.fixture
def primary(own_server, transactional_db):
    with ours_is(**from_url(own_server.url)):
        if Sample._meta.db_table not in connection.introspection.table_names():
            call_command("migrate", "django_zmsched", verbosity=0)
            run(connection, "CREATE ROLE plain LOGIN IN ROLE pg_read_all_data")
        run(connection, f"TRUNCATE {Sample._meta.db_table}, {Replica._meta.db_table}", "CHECKPOINT")
        yield own_server
        # A closed session may outlive its client for a moment, and reach into the next test.
        others = "pg_stat_activity WHERE pid <> pg_backend_pid() AND datid IS NOT NULL"
        run(connection, f"SELECT pg_terminate_backend(pid, 9000) FROM {others}")


def unprivileged():
    with ours_is(USER="plain"):
        return oldest()


@pytest.mark.only("sqlite")
def test_sqlite_is_not_asked(db, at_once, django_assert_num_queries):
    with django_assert_num_queries(0):
        assert oldest() is None


@postgres
def test_a_young_snapshot_costs_one_query_and_is_not_reported(
    primary, session, django_assert_num_queries
):
    session(*READ)
    with django_assert_num_queries(1):
        assert oldest() is None
    assert unprivileged() is None
    exposition = metrics._oldest_snapshot(None)
    assert [[each.value for each in family.samples] for family in exposition] == [[0], []]


@postgres
def test_the_first_of_two_readers_is_named_until_it_ends(primary, session, at_once):
    began = time.monotonic()
    first, second = session("SET application_name = 'pg_dump'", *READ), session(*READ)
    found = oldest()
    assert found.holder == ("session", first.pid, USER, "zmsched", "pg_dump", HOST, None)
    assert (found.precision, 0 < found.seconds < time.monotonic() - began) == ("exact", True)
    run(first, "COMMIT")
    assert oldest().holder.pid == second.pid
    run(second, "COMMIT")
    assert oldest() is None


@postgres
def test_what_holds_nothing_of_ours_is_not_reported(primary, session, at_once):
    session("BEGIN", "SELECT 1")
    session(*READ, NAME="postgres")
    assert (oldest(), unprivileged()) == (None, None)
    with transaction.atomic():
        run(connection, "SELECT txid_current()")
        assert oldest() is None


@postgres
def test_a_vacuum_is_not_reported(primary, session, at_once):
    slow = session(
        "CREATE TABLE wide AS SELECT generate_series(1, 100000)",
        "SET vacuum_cost_delay = 100",
        "SET vacuum_cost_limit = 1",
    )
    vacuum = in_thread(run, slow, "VACUUM wide")
    until(lambda: run(connection, "SELECT count(*) FROM pg_stat_progress_vacuum"))
    assert run(connection, f"SELECT backend_xmin FROM pg_stat_activity WHERE pid = {slow.pid}")
    assert (oldest(), unprivileged()) == (None, None)
    run(connection, f"SELECT pg_cancel_backend({slow.pid})")
    assert vacuum.exception(30)


@postgres
def test_a_writer_in_any_database_is_blamed_and_not_the_readers_behind_it(
    primary, session, at_once
):
    earlier, writer = session(), session(*WRITE, NAME="postgres")
    sample(0)
    run(earlier, *READ)
    session(*READ)
    for found in (oldest(), unprivileged()):
        assert (found.holder.pid, found.holder.database) == (writer.pid, "postgres")


@postgres
def test_a_long_transaction_is_only_as_old_as_what_it_holds(primary, session, at_once):
    late = session("BEGIN", "SELECT 1")
    # The heartbeat is dated ahead, so that it is clearly after the start however fast this runs.
    scenes.replica(), Replica.objects.update(beat_at=db.now() + timedelta(minutes=1))
    run(late, "SELECT txid_current()")
    assert oldest().precision == "estimate"


@postgres
def test_a_prepared_transaction_is_named_by_its_gid(primary, session, at_once):
    owner = session(*WRITE, "PREPARE TRANSACTION 'order 7'")
    try:
        for found in (oldest(), unprivileged()):
            assert found.holder == SnapshotHolder(
                "prepared", role=USER, database="zmsched", name="order 7"
            )
            assert found.precision == "exact"
        assert 'a prepared transaction (gid "order 7", role' in describe(found, db.now())
    finally:
        run(owner, "ROLLBACK PREPARED 'order 7'")


@postgres
@pytest.mark.parametrize("binding", [False, True], ids=["client binds", "server binds"])
def test_an_unprivileged_role_estimates_the_start_from_the_samples(primary, session, binding):
    sample(11)
    reader = session("SET application_name = 'report'", *READ)
    for minutes in range(10, 0, -1):
        sample(minutes)
    with ours_is(USER="plain", OPTIONS={"server_side_binding": True} if binding else {}):
        found = oldest()
    assert found.holder == ("session", reader.pid, "zmsched", "zmsched", "report", None, None)
    assert (found.precision, round(found.seconds / 60)) in {("estimate", 9), ("estimate", 10)}
    assert "since an estimated" in describe(found, db.now())


@postgres
def test_with_nothing_to_date_it_by_the_start_is_said_to_be_unknown(primary, session):
    session(*READ)
    scenes.replica()
    run(connection, "CHECKPOINT")
    found = unprivileged()
    assert "is holding vacuum back; since when is not known" in describe(found, db.now())
    assert facts(found, db.now())["since"] is None
    sample(90)
    assert "for at least 1 h 30 min; since when is not" in describe(unprivileged(), db.now())


@postgres
@pytest.mark.parametrize(
    ("what", "reported"),
    [("FUNCTION pg_control_checkpoint()", True), ("FUNCTION pg_stat_get_activity(int)", False)],
)
def test_a_revoked_privilege_spoils_no_transaction(primary, session, what, reported):
    session(*READ)
    run(connection, f"REVOKE ALL ON {what} FROM PUBLIC")
    try:
        with ours_is(USER="plain"), transaction.atomic():
            assert bool(oldest()) == reported
            assert Sample.objects.count() == 0
    finally:
        run(connection, f"GRANT ALL ON {what} TO PUBLIC")


@postgres
@pytest.mark.parametrize("slot", [None, "reports"])
def test_a_standby_is_reported_only_while_its_feedback_is_old(primary, session, slot):
    def fed_back():
        column, view = (
            ("xmin", "replication_slots") if slot else ("backend_xmin", "stat_replication")
        )
        return run(connection, f"SELECT age({column}) FROM pg_{view}")

    with Standby(primary, slot) as standby:
        until(lambda: fed_back() == 0)
        assert (oldest(), unprivileged()) == (None, None)
        reader = session(*READ, PORT=standby.port)
        sample(10), sample(5)
        for found in (oldest(), unprivileged()):
            assert (found.holder.kind, found.holder.name) == ("slot" if slot else "standby", slot)
            assert (found.holder.application, found.holder.role) == ("walreceiver", USER)
            assert (found.precision, round(found.seconds / 60)) == ("estimate", 10)
        assert oldest().holder.client == HOST
        run(reader, "COMMIT")
        until(lambda: oldest() is None)
    if slot:
        scenes.replica()
        Replica.objects.update(beat_at=db.now() - timedelta(minutes=3))
        until(lambda: oldest().holder == SnapshotHolder("slot", name=slot))
        run(connection, f"SELECT pg_drop_replication_slot('{slot}')")
    assert oldest() is None


@pytest.mark.parametrize("first", [1000, 2**32 - 700])
def test_an_estimate_lies_between_two_landmarks_even_where_the_ids_wrap(first):
    ids = [(first + each) % 2**32 for each in (-900, 0, 500, 1000, 1100)]
    hold = Hold(SnapshotHolder("standby"), None, ids.pop(2))
    landmarks = [*map(Landmark, ids, (900, 600, 360, 0))]
    assert snapshots._dated(hold, landmarks)[1:] == (480, "estimate")


@postgres
def test_status_the_overview_and_the_metrics_name_it_and_health_passes(
    session, at_once, admin_client
):
    def zmsched(*arguments):
        call_command("zmsched", *arguments, stdout=(output := io.StringIO()))
        return output.getvalue()

    name = '<b>%s "x"</b>\\'
    scenes.replica()
    reader = session(*READ, OPTIONS={"application_name": name})
    status, data = zmsched("status"), json.loads(zmsched("status", "--json"))
    assert status.startswith("warning: A snapshot has held vacuum back for ")
    assert f"a session (pid {reader.pid}, " in status and f'application "{name}"' in status
    assert data["oldest_snapshot"].items() >= {"pid": reader.pid, "application": name}.items()
    assert json.loads(zmsched("health", "--json"))["healthy"]

    page = admin_client.get("/admin/django_zmsched/").text
    assert "&lt;b&gt;%s &quot;x&quot;&lt;/b&gt;" in page and "Work is flowing" in page

    scraped = metrics.render(Meter().snapshot())
    series = {each.name: each.samples for each in text_string_to_metric_families(scraped)}
    [age], [whose] = (series[f"zmsched_oldest_snapshot_{each}"] for each in ("seconds", "info"))
    assert age.value > 0
    assert whose.labels.items() >= {"pid": str(reader.pid), "application": name}.items()
    assert scenes.SECRET not in status + str(data) + page + scraped


def oldest_afresh():
    """InnoDB refreshes its list of transactions only when nobody has read it for 0.1 s."""
    run(connection, "DO SLEEP(0.11)")
    return oldest()


@mysql
def test_a_long_statement_counts_even_under_read_committed(session, at_once):
    scenes.replica()
    reader = session()
    query = in_thread(run, reader, f"SELECT SLEEP(60), name FROM {Replica._meta.db_table}")
    try:
        until(lambda: (found := oldest_afresh()) and found.holder.pid == reader.pid)
    finally:
        run(connection, f"KILL QUERY {reader.pid}")
        query.exception(30)


@mysql
@pytest.mark.parametrize("zone", ["EAST-5:30", "WEST+8"])
def test_a_read_view_has_its_true_age_in_any_time_zone(
    session, at_once, require, monkeypatch, zone
):
    require(MariaDB.installed(), "MariaDB")
    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            server = stack.enter_context(MariaDB())
        stack.enter_context(ours_is(**from_url(server.url)))
        run(connection, "CREATE TABLE t (n int)")
        session("BEGIN", "SELECT * FROM t")  # Under READ COMMITTED, this keeps no read view.
        assert oldest_afresh() is None
        reader = session(*READ_VIEW)
        for own_zone in ("SYSTEM", "+00:00", "+03:00"):
            run(connection, f"SET time_zone = '{own_zone}'")
            found = oldest_afresh()
            assert found.holder[:4] == ("session", reader.pid, USER, "zmsched")
            assert (found.precision, found.seconds < 60) == ("exact", True)

        run(connection, f"CREATE USER plain@'{HOST}'", f"GRANT ALL ON zmsched.* TO plain@'{HOST}'")
        with ours_is(USER="plain"), transaction.atomic():
            assert oldest_afresh() is None
            assert run(connection, "SELECT 1") == 1
        run(reader, "COMMIT")
        assert oldest_afresh() is None
