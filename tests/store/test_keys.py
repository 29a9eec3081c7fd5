"""Dedupe and coalesce keys, alone and under concurrent callers."""

import threading
import tracemalloc
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.db.models import Q

from django_zmsched import Fixed, Worker, enqueue, enqueue_many, job
from django_zmsched.models import Job
from django_zmsched.store.jobs import claims, inserts, operations
from django_zmsched.testing import drain, enqueued
from tests.app.models import Effect
from tests.app.tasks import note, record
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until


def test_a_dedupe_key_is_held_in_every_state_until_dedupe_for(db, clock):
    first = record.using(dedupe_key="k").enqueue("first")
    repeat = record.using(dedupe_key="k").enqueue("second")
    assert (repeat, repeat.created, repeat.payload) == (first, False, {"key": "first"})
    drain()
    clock.advance(timedelta(days=90, seconds=-1))
    assert record.using(dedupe_key="k").enqueue("x").state == "done" and record.find("k") == first
    assert enqueue_many([record.using(dedupe_key="k").prepare("x")]) == 0
    clock.advance(1)
    assert record.find("k") is None
    assert enqueue_many([record.using(dedupe_key="k").prepare("x")]) == 1
    assert record.find("k") != first


def test_dedupe_for_may_be_zero_and_the_handlers_code_decides(db):
    brief = job(name="brief", dedupe_for=0)(lambda: None)
    enqueue("brief", dedupe_key="k")
    assert not brief.using(dedupe_key="k").enqueue().created
    drain()
    assert brief.using(dedupe_key="k").enqueue().created


def test_keys_are_exact(db):
    keys = ["a", "A", "á", "a ", " a", "😀" * 1000, "😀" * 999 + "😁"]
    assert all(record.using(dedupe_key=key).enqueue("x").created for key in keys)
    assert [record.find(key).dedupe_key for key in keys] == keys
    assert record.using(coalesce_key="a").enqueue("x").created


def test_two_names_with_one_key_are_two_jobs_with_two_idempotency_keys(db):
    seen = set()
    for name in ("one", "One"):
        job(name=name)(lambda ctx: seen.add(ctx.idempotency_key)).using(dedupe_key="k").enqueue()
    assert (drain(), len(seen)) == (2, 2)


def test_a_key_stored_under_an_alias_still_holds(db):
    old = enqueue("old", dedupe_key="k")
    new = job(name="new", aliases=["old"])(lambda: None)
    assert new.using(dedupe_key="k").enqueue() == old == new.find("k")
    assert enqueue_many([new.using(dedupe_key="k").prepare()]) == 0
    assert new.cancel("k")


@pytest.mark.parametrize("commit", [False, True])
def test_a_repeat_waits_for_the_first_caller_and_keeps_its_transaction(transactional_db, commit):
    asking = threading.Event()

    def second():
        with transaction.atomic():
            asking.set()
            sent = record.using(dedupe_key="k").enqueue("second")
            note("after")
            return sent

    with uncommitted(lambda: record.using(dedupe_key="k").enqueue("first"), commit=commit):
        waiting = in_thread(second)
        asking.wait(30)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
    assert waiting.result(30).created is not commit
    assert [each.payload["key"] for each in enqueued()] == ["first" if commit else "second"]
    assert Effect.objects.get().key == "after"


def test_many_coalesce_into_one_and_one_more_while_it_runs_even_if_that_fails(db):
    runs = []

    @job(backoff=Fixed(0))
    def reindex(ctx):
        runs.append(ctx.job_id)
        if len(runs) == 1:
            assert [again.enqueue().created for _ in range(2)] == [True, False]
            raise ValueError

    again = reindex.using(coalesce_key="42")
    assert [again.enqueue().created for _ in range(3)] == [True, False, False]
    assert enqueue_many(again.prepare() for _ in range(3)) == 0
    drain()
    assert (len(runs), len(set(runs))) == (3, 2)
    assert [each.state for each in enqueued()] == ["done", "done"]


@pytest.mark.parametrize(
    ("first", "second", "state"),
    [
        (60, None, "done"),
        (60, 60, "done"),
        (None, 1, "done"),
        (900, 1, "done"),
        (60, 1, "cancelled"),
    ],
)
def test_a_coalesced_job_expires_with_the_last_who_joined_it(db, clock, first, second, state):
    reindex = job(name="reindex")(lambda: None)
    reindex.using(coalesce_key="42", expires=first).enqueue()
    clock.advance(600)
    joined = reindex.using(coalesce_key="42", expires=second).enqueue()
    clock.advance(30), drain()
    assert (joined.created, joined.wait(0).state) == (False, state)


def test_a_moved_coalesced_job_still_outlasts_every_caller(db, clock):
    first = record.using(coalesce_key="k", expires=60).enqueue("k")
    record.using(coalesce_key="k", expires=600).enqueue("k")
    operations.move(Q(pk=first.pk), clock.now() + timedelta(hours=1))
    clock.advance(3600 + 599), drain()
    assert first.wait(0).state == "done"


@pytest.mark.only("postgresql")
def test_callers_who_extend_coalesced_jobs_do_not_wait_for_each_other(transactional_db):
    def reindex(key):
        return record.using(coalesce_key=key, expires=3600).enqueue(key)

    def request(first, second):
        with transaction.atomic():
            joined, _, own, _ = reindex(first), both.wait(10), reindex(second), both.wait(10)
        return joined.created, own.created

    both = threading.Barrier(2)
    reindex("a"), reindex("b")
    callers = in_thread(request, "a", "b"), in_thread(request, "b", "a")
    assert [each.result(20) for each in callers] == [(False, True)] * 2
    assert not reindex("a").created


def test_a_cancelled_job_frees_its_coalesce_key(db):
    record.using(coalesce_key="k").enqueue("a").cancel()
    assert record.using(coalesce_key="k").enqueue("a").created


@pytest.mark.parametrize("in_bulk", [False, True])
def test_a_coalesced_job_sees_the_data_of_every_caller_that_joined(monkeypatch, running, in_bulk):
    @job
    def count():
        return Effect.objects.count()

    joining = count.using(coalesce_key="k")
    sent = joining.enqueue()

    def join():
        enqueue_many([joining.prepare()]) if in_bulk else joining.enqueue()
        note("late")

    tries, claim = [], claims.claim
    monkeypatch.setattr(claims, "claim", lambda *a, **k: (claim(*a, **k), tries.append(a))[0])
    worker = running(Worker([count]))
    with uncommitted(join):
        worker.start()
        if connection.vendor != "sqlite":  # There, the worker waits for the one write lock.
            until(lambda: len(tries) >= 2)
    assert sent.wait(30).result == 1 and len(enqueued()) == 1


@pytest.mark.only("postgresql", "mysql")
def test_large_enqueues_of_the_same_keys_in_opposite_orders(transactional_db, monkeypatch):
    monkeypatch.setattr(inserts, "CHUNK", 50)
    halfway = threading.Barrier(2, timeout=30)

    def prepared(numbers):
        for place, number in enumerate(numbers):
            if place == 200:
                halfway.wait()
            yield record.using(dedupe_key=str(number)).prepare("a")

    callers = [in_thread(enqueue_many, prepared(range(400)[::step])) for step in (1, -1)]
    assert sum(each.result(60) for each in callers) == Job.objects.count() == 400


@pytest.mark.once
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.slow
def test_bulky_metadata_is_stored_in_flat_memory(db, keyed):
    def prepared(number):
        key = str(number) if keyed else None
        return record.using(dedupe_key=key, metadata={"text": f"{number:200000}"}).prepare("a")

    tracemalloc.start()
    try:
        assert enqueue_many(map(prepared, range(300))) == 300
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
