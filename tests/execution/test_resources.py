"""One job leaves nothing to the next, and an ordinary job pays nothing for that."""

import pytest
from asgiref.sync import sync_to_async
from django.core.cache import cache
from django.db import connection
from django.db.backends.signals import connection_created
from redis import Redis as Client

from django_zmsched import Worker, enqueue_many, job
from django_zmsched.models import Job
from django_zmsched.store.sessions import changes_session
from django_zmsched.store.vendors.state import state_of
from tests.app.tasks import note, record_atomic
from tests.support.rows import sql
from tests.support.scenes import fresh
from tests.support.servers import Redis

pytestmark = pytest.mark.django_db(transaction=True)
LITTER = {
    "postgresql": [
        ("SET search_path = nowhere", "SHOW search_path"),
        (
            "select set_config('app.tenant', 'a', false)",
            "SELECT current_setting('app.tenant', true)",
        ),
        (
            "SELECT pg_advisory_lock(7)",
            "SELECT count(*) FROM pg_locks WHERE objid = 7 AND pid = pg_backend_pid()",
        ),
        ("/* why */ CREATE TEMP TABLE mine (n int)", "SELECT to_regclass('mine')"),
        ("SELECT 1;\n  set time zone 'Asia/Tokyo'", "SHOW TimeZone"),
    ],
    "mysql": [
        ("SET @tenant = 'a'", "SELECT @tenant"),
        ("SELECT GET_LOCK('mine', 0)", "SELECT IS_USED_LOCK('mine') <=> CONNECTION_ID()"),
    ],
    "sqlite": [
        ("PRAGMA foreign_keys = OFF", "PRAGMA foreign_keys"),
        ("CREATE TEMPORARY TABLE mine (n int)", "SELECT count(*) FROM sqlite_temp_master"),
    ],
}


@pytest.mark.parametrize(("change", "look"), LITTER[connection.vendor])
@pytest.mark.parametrize("is_async", [False, True])
def test_what_a_job_does_to_its_session_is_gone_for_the_next(running, change, look, is_async):
    def litter():
        before = str(sql(look))
        sql(change)
        return before, str(sql(look))

    async def async_litter():
        return await sync_to_async(litter)()

    task = job(name="litter")(async_litter if is_async else litter)
    first, second, atomic = task.enqueue(), task.enqueue(), record_atomic.enqueue("a")
    running(Worker([task, record_atomic], concurrency=1)).run_once()
    before, after = fresh(first).result
    assert before != after and fresh(second).result == [before, after]
    assert (fresh(atomic).state, atomic.attempts) == ("done", 1)


@pytest.mark.once
@pytest.mark.parametrize(
    "statement",
    [
        'UPDATE "t" SET "a" = 1',
        "SET LOCAL statement_timeout = 5",
        "SET CONSTRAINTS ALL DEFERRED",
        "SELECT pg_advisory_xact_lock(1), set_config('a', 'b', true)",
        'SELECT "door_lock", "temperature" FROM t',
        "\n  UPDATE t\n  SET a = 1",
        "INSERT INTO t VALUES (1) ON CONFLICT (a)\nDO UPDATE\nSET a = 2",
    ],
)
def test_statements_that_leave_nothing_behind(statement):
    assert not changes_session(statement)


def test_what_the_project_sets_on_each_new_connection_stays_and_costs_no_reconnect(running):
    opened = []

    def set_up(connection, **kwargs):
        if state_of(connection).role == "job":
            opened.append(connection.cursor().execute(LITTER[connection.vendor][-1][0]))

    task = job(name="writes", atomic=True)(lambda: note("a"))
    enqueue_many(task.prepare() for _ in range(10))
    connection_created.connect(set_up)
    running(Worker([task], concurrency=1)).run_once()
    # On MySQL, Django opens one more to learn the server's version.
    assert Job.objects.filter(state="done").count() == 10 and 0 < len(opened) <= 2


@pytest.mark.once
@pytest.mark.parametrize("is_async", [False, True])
def test_a_slot_keeps_its_cache_connection(running, require, settings, is_async):
    async def async_touch():
        await cache.aset("k", 1)

    require(Redis.installed(), "redis-server")
    task = job(name="touch")(async_touch if is_async else lambda: cache.set("k", 1))
    with Redis() as server, Client.from_url(server.url) as client:
        backend = "django.core.cache.backends.redis.RedisCache"
        settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": server.url}}
        before = client.info()["total_connections_received"]
        enqueue_many(task.prepare() for _ in range(60))
        assert running(Worker([task], concurrency=2)).run_once() == 60
        assert 0 < client.info()["total_connections_received"] - before <= 2
