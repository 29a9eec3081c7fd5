"""After a burst, the connections that it opened are closed, and never under a handler."""

import asyncio
import gc
import threading

import pytest
from asgiref.sync import sync_to_async
from django.core.cache import cache
from django.db import connection, connections
from redis import Redis as Client

from django_zmsched import Scheduler, Worker, cron, enqueue_many, job
from django_zmsched.clock import SYSTEM
from django_zmsched.execution.runners.resources import Resources
from django_zmsched.execution.runners.slot_threads import SlotThreads
from tests.app import resting
from tests.support.rows import sql
from tests.support.servers import Redis
from tests.support.waiting import until

pytestmark = [pytest.mark.only("postgresql"), pytest.mark.django_db(transaction=True)]


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setattr(Resources, "IDLE_SECONDS", 0.3)


@pytest.fixture(autouse=True)
def _no_collector():
    """The garbage collector would close what we forget to."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def two_aliases(monkeypatch):
    monkeypatch.setitem(connections.settings, "other", {**connection.settings_dict})
    # Django's test case refuses to connect an alias that it has not been told of.
    monkeypatch.setattr(type(connections["default"]), "ensure_connection", _ensure_connection)


def _ensure_connection(self):
    if self.connection is None:
        self.connect()


def backend(alias="default"):
    with connections[alias].cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


def still_open(backends):
    return len({pid for (pid,) in sql("SELECT pid FROM pg_stat_activity")} & set(backends))


class Burst:
    """Handlers that all hold their connections at the same time."""

    def __init__(self, many):
        self.backends, self._all = [], threading.Barrier(many)

    def hold(self):
        self.backends += [backend(alias) for alias in connections]
        self._all.wait(30)

    def handler(self, is_async=False):
        async def awaited():
            await sync_to_async(self.hold)()

        return awaited if is_async else lambda: self.hold()


@pytest.mark.parametrize("many", [2, 8])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_trickle_keeps_one_slots_connections_and_silence_none(
    running, two_aliases, many, is_async
):
    burst = Burst(many)
    task, drop = job(name="burst")(burst.handler(is_async)), job(name="drop")(lambda: backend())
    worker = running(Worker([task, drop], concurrency=many))
    enqueue_many(task.prepare() for _ in range(many))
    worker.start()
    until(lambda: len(set(burst.backends)) == 2 * many)
    until(lambda: drop.enqueue().wait(30).result and still_open(burst.backends) <= 2, 10)
    until(lambda: not still_open(burst.backends), 10)
    assert drop.enqueue().wait(30).state == "done"


def test_an_async_handler_keeps_its_connection_however_long_it_awaits(running, monkeypatch):
    asked, end_if_idle = [], SlotThreads.end_if_idle
    monkeypatch.setattr(
        SlotThreads, "end_if_idle", lambda *args: (end_if_idle(*args), asked.append(1))[0]
    )

    async def patient():
        before, seen = await sync_to_async(backend)(), len(asked)
        await asyncio.to_thread(until, lambda: len(asked) > seen + 1)
        return before == await sync_to_async(backend)()

    task = job(name="patient", attempts=1)(patient)
    running(Worker([task], concurrency=1)).start()
    assert task.enqueue().wait(30).result is True


def test_no_work_is_lost_to_a_thread_that_ends_as_it_is_borrowed(monkeypatch):
    monkeypatch.setattr(Resources, "IDLE_SECONDS", 1e-5)
    pool = SlotThreads(SYSTEM, 60, "job")
    for _ in range(1000):
        thread, done = pool.borrow(), threading.Event()
        thread.submit(done.set)
        assert done.wait(10)
        pool.give_back(thread)
    pool.keep_none()


def test_schedules_keep_no_connection_between_runs(running, clock):
    burst = Burst(4)
    declare = (cron("* * * * *", name=f"s{n}", runs="once-per-replica") for n in range(4))
    scheduler = running(Scheduler([each(burst.handler()) for each in declare]))
    scheduler.tick(), clock.advance(60), scheduler.tick()
    assert len(set(burst.backends)) == 4
    until(lambda: not still_open(burst.backends), 10)


def test_an_idle_child_process_disconnects_and_stays(running, monkeypatch):
    monkeypatch.setenv("TEST_IDLE_SECONDS", "0.3")
    running(Worker([resting], concurrency=1)).start()
    process, first = resting.process_and_backend.enqueue().wait(60).result
    until(lambda: not still_open([first]), 10)
    assert resting.process_and_backend.enqueue().wait(60).result[0] == process


def test_an_idle_slot_disconnects_from_its_cache(running, require, settings):
    require(Redis.installed(), "redis-server")
    # The handler leaves a reference behind, as a module that keeps its cache in a global does.
    kept = []
    task = job(name="touch")(lambda: kept.append(cache.get.__self__) or cache.set("k", 1))
    with Redis() as server, Client.from_url(server.url) as client:
        redis = "django.core.cache.backends.redis.RedisCache"
        settings.CACHES = {"default": {"BACKEND": redis, "LOCATION": server.url}}
        running(Worker([task], concurrency=1)).start()
        assert task.enqueue().wait(30).state == "done"
        until(lambda: client.info()["connected_clients"] == 1, 10)
