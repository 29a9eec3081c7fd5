"""A slot has a thread, and its connections, only while its handler needs one."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
from django.core.cache import caches
from django.core.cache.backends.locmem import LocMemCache
from django.db import connection, transaction

from django_zmsched import Scheduler, Worker, cron, enqueue_many, job
from django_zmsched.execution.runners import slots
from django_zmsched.execution.runners.resources import Resources
from django_zmsched.execution.runners.slot_threads import SlotThreads
from django_zmsched.models import Job
from tests.app.models import Effect
from tests.app.tasks import note, record
from tests.support import parts
from tests.support.rows import sql
from tests.support.scenes import fresh
from tests.support.threads import in_thread
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


def slot_threads():
    return {each for each in threading.enumerate() if each.name == "zmsched-slot"}


@pytest.mark.once
def test_async_jobs_that_only_wait_take_no_thread_and_no_more_than_their_slots(running):
    before, barrier, seen = slot_threads(), asyncio.Barrier(300), []
    inside, busy = set(), []

    @job(timeout=30, attempts=1)
    async def wait(ctx):
        inside.add(ctx.job_id)
        busy.append(len(inside))
        if await barrier.wait() == 0:
            seen.append(slot_threads() - before)
        inside.remove(ctx.job_id)

    enqueue_many(wait.prepare() for _ in range(600))
    worker = running(Worker([wait], concurrency=300))
    assert worker.run_once() == Job.objects.filter(state="done").count() == 600
    assert seen == [set(), set()]
    assert max(busy) == 300


def test_jobs_that_come_one_by_one_share_one_thread(running):
    @job
    async def count():
        return await Effect.objects.acount()

    before = slot_threads()
    worker = running(Worker([record, count], concurrency=50))
    worker.start()
    for n in range(1, 4):
        record.enqueue("a").wait(30)
        assert count.enqueue().wait(30).result == n
    assert len(slot_threads() - before) <= 2


def test_a_task_that_a_handler_left_behind_can_still_query(running):
    go, left = threading.Event(), []

    async def later():
        await asyncio.to_thread(go.wait, 30)
        await Effect.objects.acreate(key="late")

    @job
    async def leave():
        left.append(asyncio.create_task(later()))

    leave.enqueue(), running(Worker([leave])).run_once(), go.set()
    until(left[0].done)
    assert left[0].exception() is None and Effect.objects.get().key == "late"


@pytest.mark.once
def test_a_job_waits_and_spends_nothing_while_no_thread_can_be_started(running, monkeypatch):
    borrow, refusals = SlotThreads.borrow, iter(range(3))

    def scarce(self):
        if next(refusals, None) is not None:
            raise RuntimeError("can't start new thread")
        return borrow(self)

    monkeypatch.setattr(SlotThreads, "borrow", scarce)
    sent = record.enqueue("a")
    assert running(Worker([record])).run_once() == 1
    assert (fresh(sent).state, sent.attempts) == ("done", 1)


def replace_rests(monkeypatch, sleep):
    """A resting slot calls `sleep` instead, with the longest time that it might have rested."""
    monkeypatch.setattr(slots, "time", SimpleNamespace(monotonic=time.monotonic, sleep=sleep))
    monkeypatch.setattr(slots, "random", SimpleNamespace(uniform=max))


@pytest.mark.once
def test_rests_for_a_lone_job_grow_until_there_is_a_connection(running, monkeypatch):
    answers, rests = iter([False, False, False, True, False, True]), []
    monkeypatch.setattr(Resources, "before_handler", lambda *_, **__: next(answers))
    replace_rests(monkeypatch, rests.append)
    running(Worker([record], concurrency=1)).start()
    assert [record.enqueue(key).wait(30).attempts for key in "ab"] == [1, 1]
    assert rests == [0.2, 0.4, 0.8, 0.2]


@pytest.mark.once
def test_a_thread_that_was_refused_a_connection_goes_behind_one_that_has_it(running, monkeypatch):
    seen, refused = [], threading.Event()

    def only_the_first_connects(resources, needs_database):
        seen.append(resources)
        if resources is not seen[0]:
            refused.set()
        return refused.wait(30) and resources is seen[0]

    def idle():
        return len(worker.pipeline.crews[0].slots.threads._idle)

    monkeypatch.setattr(Resources, "before_handler", only_the_first_connects)
    worker = running(parts.worker([record], concurrency=2))
    # The refused thread rests until the other is idle, so it is the last to come back.
    replace_rests(monkeypatch, lambda _: until(lambda: Effect.objects.count() >= 2 and idle()))
    enqueue_many(record.prepare(key) for key in "ab")
    worker.start()
    until(lambda: idle() == 2)
    asked = len(seen)
    assert record.enqueue("c").wait(30).state == "done"
    assert seen[asked:] == seen[:1]


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("unseen", [False, True])
def test_an_atomic_job_that_drops_prepared_statements_spends_no_attempt(running, unseen):
    @job(atomic=True, attempts=1)
    def drop(key):
        note(key), calls.append(key)
        if key == "b" and calls.count(key) == 1:
            (connection.connection.cursor().execute if unseen else sql)("DEALLOCATE ALL")
        assert len(calls) < 10

    calls = []
    enqueue_many(drop.prepare(key) for key in "abc")
    running(Worker([drop], concurrency=1)).run_once()
    assert set(Job.objects.values_list("state", "attempts")) == {("done", 1)}
    assert sorted(Effect.objects.values_list("key", flat=True)) == [*"abc"]


@pytest.mark.only("postgresql")
def test_an_atomic_job_whose_commit_is_refused_is_not_done(running):
    @job(atomic=True, attempts=1)
    def twice():
        sql("CREATE TABLE pairs (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        sql("INSERT INTO pairs VALUES (1), (1)")

    sent = twice.enqueue()
    running(Worker([twice], on_error=lambda *_: None)).run_once()
    assert (fresh(sent).state, sent.error_type) == ("dead", "IntegrityError")
    assert "pairs" not in connection.introspection.table_names()


@pytest.mark.only("postgresql", "mysql")
def test_an_atomic_job_that_is_cancelled_before_it_can_know_has_no_effect(running):
    @job(atomic=True)
    def overtaken(ctx):
        assert in_thread(sent.cancel).result(30)
        note("effect")

    sent = overtaken.enqueue()
    assert running(Worker([overtaken])).run_once() == 1
    assert (fresh(sent).state, Effect.objects.count()) == ("cancelled", 0)


@pytest.mark.once
def test_a_cache_that_an_async_job_has_kept_works_anywhere(running):
    kept = []

    @job
    async def keep():
        kept.append(caches["default"])
        await kept[0].aset("key", 1)

    keep.enqueue(), running(Worker([keep])).run_once()
    assert kept[0].get("key") == 1 and isinstance(kept[0], LocMemCache)


def test_a_run_that_was_once_refused_a_connection_is_cleaned_up_after(monkeypatch, clock, running):
    @cron("@hourly", runs="once-per-replica")
    def leaves_a_transaction_open():
        transaction.atomic().__enter__()

    answers, errors = iter([False]), []
    monkeypatch.setattr(Resources, "before_handler", lambda *_, **__: next(answers, True))
    scheduler = Scheduler(
        [leaves_a_transaction_open], on_error=lambda *told: errors.append(told[2])
    )
    clock.advance(3600), running(scheduler).tick()
    assert [type(each) for each in errors] == [transaction.TransactionManagementError]
