"""Each of these fails if Django or asgiref changes an undocumented name that we use."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import sync_to_async
from django.core.management import BaseCommand
from django.db import DatabaseError, connection, transaction
from django.db.backends.utils import CursorWrapper
from django.test.utils import CaptureQueriesContext
from django.utils import autoreload, translation
from django.utils.functional import SimpleLazyObject

from django_zmsched import compat
from django_zmsched.models import Job
from tests.support.threads import in_thread


@pytest.fixture
def own(transactional_db):
    made = compat.new_connection("default")
    yield made
    compat.discard(made)


def test_a_new_connection_has_its_own_options_and_features(own):
    own.settings_dict["OPTIONS"]["marker"] = True
    assert "marker" not in connection.settings_dict["OPTIONS"]
    del own.settings_dict["OPTIONS"]["marker"]
    assert own.features.can_use_chunked_reads
    compat.fetch_iterators_whole(own)
    assert not own.features.can_use_chunked_reads and connection.features.can_use_chunked_reads


def test_a_connections_driver_and_transaction_are_read_without_opening_it(own):
    assert (compat.driver(own), compat.in_atomic_block(own)) == (None, False)
    own.ensure_connection()
    assert compat.driver(own).cursor and compat.commits_at_once(own)
    assert compat.has_usual_autocommit(own)
    own.set_autocommit(False)
    assert not (compat.commits_at_once(own) or compat.has_usual_autocommit(own))
    with transaction.atomic():
        assert compat.in_atomic_block(connection) and not compat.commits_at_once(connection)


@pytest.mark.only("postgresql")
def test_a_connection_that_is_dropped_from_its_pool_is_replaced(own, request):
    own.settings_dict["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 1}
    request.addfinalizer(own.close_pool)
    own.ensure_connection()
    first = compat.driver(own)
    compat.drop_from_pool(own), own.ensure_connection()
    assert compat.pool_size(own) == 1 and first.closed and not compat.driver(own).closed
    own.close()


def test_a_discarded_connection_is_like_a_new_one(transactional_db):
    ran = []
    transaction.atomic().__enter__(), transaction.atomic().__enter__()
    transaction.on_commit(lambda: ran.append("stale")), transaction.set_rollback(True)
    compat.discard(connection)
    with transaction.atomic(durable=True):
        transaction.on_commit(lambda: ran.append(Job.objects.count()))
    assert ran == [0]


def test_errors_age_and_the_query_log(own):
    own.settings_dict["CONN_MAX_AGE"] = 60
    with CaptureQueriesContext(own), own.cursor() as cursor:
        assert not compat.had_errors(own)
        with pytest.raises(DatabaseError):
            cursor.execute("SELECT nonsense")
    now = time.monotonic()
    assert [compat.is_past_max_age(own, now + each) for each in (0, 61)] == [False, True]
    assert compat.had_errors(own) and own.queries
    compat.forget_queries(own)
    assert own.queries == []


def test_transactions_and_their_hooks(db):
    assert not compat.in_own_transaction(connection)
    with transaction.atomic():
        transaction.on_commit(print), transaction.set_rollback(True)
        assert compat.in_own_transaction(connection) and compat.awaits_commit(connection, print)
        assert compat.clear_rollback_flag(connection) and not transaction.get_rollback()
        transaction.set_rollback(True)
    assert not compat.awaits_commit(connection, print)


def test_the_sql_of_a_queryset(db):
    sql, params = compat.sql_of(Job.objects.filter(name="n"))
    assert params == ("n",) and list(Job.objects.raw(sql, params)) == []


def test_sync_calls_go_to_our_executor():
    async def ask(calls):
        calls.adopt_task()
        return await asyncio.create_task(sync_to_async(threading.current_thread)())

    with ThreadPoolExecutor(1, "ours") as executor:
        assert asyncio.run(ask(compat.SyncCalls(executor))).name.startswith("ours")


def test_the_command_line_and_the_reloader(monkeypatch):
    class Command(BaseCommand):
        requires_system_checks = []

        def handle(self, **options):
            pass

    command = Command()
    assert not compat.owns_process(command)
    command.run_from_argv(["manage.py", "name"])
    assert compat.owns_process(command) and compat.own_command_line()[0] == sys.executable
    monkeypatch.setattr(
        autoreload.StatReloader, "run_loop", lambda self: autoreload.trigger_reload("f")
    )
    assert compat.wait_for_code_change(threading.main_thread()) is None


def test_hooks_on_a_connection_see_what_a_patched_cursor_does_not(own, monkeypatch):
    seen = []
    compat.around_connect(own, lambda connect: (connect(), seen.append("connected")))
    compat.hide_from_tracers(own), own.ensure_connection()
    compat.wrap_statements(own, lambda execute, sql, *rest: (seen.append(sql), execute(sql, *rest)))
    with monkeypatch.context() as patch:
        patch.setattr(CursorWrapper, "execute", lambda *args: pytest.fail("it was traced"))
        for own.force_debug_cursor in (False, True):
            own.cursor().execute("SELECT 1")
    assert seen[-3:] == ["connected", "SELECT 1", "SELECT 1"] and len(own.queries) == 1


def test_one_statement_is_kept_from_tracers(own, monkeypatch):
    own.ensure_connection()
    for own.force_debug_cursor in (False, True):
        with own.cursor() as cursor, monkeypatch.context() as patch:
            patch.setattr(CursorWrapper, "execute", lambda *args: pytest.fail("it was traced"))
            compat.untraced(cursor).execute("SELECT 7")
            assert cursor.fetchone() == (7,)
    assert [each["sql"] for each in own.queries] == ["SELECT 7"]


def test_a_shared_connection_and_a_lazy_object(own):
    compat.share_between_threads(own)
    in_thread(own.validate_thread_sharing).result(30)
    assert type(compat.evaluated(SimpleLazyObject(lambda: SimpleLazyObject(list)))) is list


def test_a_stand_in_asks_anew_at_each_use():
    words = iter(["one", "two"])
    stand_in = compat.stand_in(lambda: next(words))
    assert [stand_in.upper(), stand_in.upper()] == ["ONE", "TWO"]


def test_untranslated_keeps_the_language():
    with translation.override("de"):
        with compat.untranslated():
            assert (translation.gettext("Search"), translation.get_language()) == ("Search", "de")
        assert translation.gettext("Search") == "Suchen"


def test_only_the_outermost_block_commits_on_exit(transactional_db):
    with transaction.atomic():
        assert compat.commits_on_exit(connection)
        with transaction.atomic(savepoint=False):
            assert not compat.commits_on_exit(connection)


def test_changed_settings_are_those_that_the_module_does_not_have(settings):
    settings.MARKER, settings.TIME_ZONE = 1, "Asia/Tokyo"
    module, changed = compat.changed_settings()
    assert (module, changed["MARKER"], changed["TIME_ZONE"]) == ("tests.settings", 1, "Asia/Tokyo")
    assert "INSTALLED_APPS" not in changed


def test_open_blocks_counts_those_without_a_savepoint_too(transactional_db):
    assert compat.open_blocks(connection) == 0
    with transaction.atomic(), transaction.atomic(savepoint=False):
        assert compat.open_blocks(connection) == 2


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_callback_comes_once_after_the_outermost_block_of_our_own(db, rolls_back):
    depths, tests_own = [], compat.testcase_blocks(connection)
    with transaction.atomic():
        with transaction.atomic():
            compat.after_transaction(
                connection, lambda: depths.append(compat.open_blocks(connection))
            )
        transaction.set_rollback(rolls_back)
    with transaction.atomic():
        assert depths == [tests_own] and tests_own > 0
