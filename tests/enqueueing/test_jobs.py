"""A job's life, run with `drain()` under the fake clock."""

import asyncio
import contextvars
from contextlib import contextmanager
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test import TestCase

from django_zmsched import (
    Exponential,
    Fixed,
    GiveUp,
    InvalidPayload,
    Retry,
    Snooze,
    Worker,
    current_context,
    enqueue,
    enqueue_many,
    job,
)
from django_zmsched.models import Job
from django_zmsched.store import pruning
from django_zmsched.store.jobs import inserts, operations
from django_zmsched.testing import drain, enqueued
from tests.app.models import Effect
from tests.app.tasks import note, record

pytestmark = pytest.mark.django_db


def keys():
    return list(Effect.objects.order_by("pk").values_list("key", flat=True))


def fate(sent):
    sent.refresh_from_db()
    return sent.state, sent.reason, sent.attempts


def raising(error, **options):
    @job(**options)
    def handler():
        raise error

    return handler


class UsersOwnTest(TestCase):
    def test_enqueue_drain_and_assert(self):
        sent = record.enqueue("a", detail="b")
        assert [each.payload for each in enqueued(record)] == [{"key": "a", "detail": "b"}]
        assert (sent.created, sent.state, sent.id.version, keys()) == (True, "pending", 7, [])
        assert drain() == 1
        assert (fate(sent), sent.result, keys()) == (("done", "", 1), "a", ["a"])


def test_enqueue_is_part_of_the_callers_transaction():
    with transaction.atomic():
        record.enqueue("a")
        transaction.set_rollback(True)
    assert enqueued() == []


def test_by_name_async_and_chained():
    @job
    async def later(key):
        await Effect.objects.acreate(key=key)
        await record.aenqueue(f"{key}2")

    enqueue(" record ", {"key": "a"})
    async_to_sync(later.using(priority=-1).aenqueue)("b")
    assert (drain(), keys()) == (3, ["a", "b", "b2"])


def test_the_context(clock):
    seen = {}

    @job(name="probe")
    def probe(ctx):
        fields = "job_id name attempt enqueued_at due_at scheduled_for dedupe_key correlation_id"
        seen.update({each: getattr(ctx, each) for each in fields.split()}, metadata=ctx.metadata)
        assert current_context() is ctx
        ctx.progress(3, 4)
        record.enqueue("child")

    start = clock.now()
    sent = (
        probe.using(dedupe_key="k", delay=5).using(correlation_id="c", metadata={"a": 1}).enqueue()
    )
    clock.advance(9)
    drain()
    assert seen == {
        "job_id": sent.id,
        "name": "probe",
        "attempt": 1,
        "enqueued_at": start,
        "due_at": start + timedelta(seconds=5),
        "scheduled_for": None,
        "dedupe_key": "k",
        "correlation_id": "c",
        "metadata": {"a": 1},
    }
    assert sent.wait(0).progress == (3, 4)
    assert enqueued(record)[0].correlation_id == "c"


def test_priority_then_time_due_across_names_while_queues_take_turns(clock):
    other = job(name="other")(lambda key: note(key))
    for key in ("q1", "q2", "q3"):
        record.using(queue="q").enqueue(key)
    record.enqueue("now")
    other.using(due_at=clock.now() - timedelta(hours=1)).enqueue("older")
    record.using(priority=5, delay=1).enqueue("urgent")
    clock.advance(1)
    drain()
    assert keys() == ["urgent", "q1", "older", "q2", "now", "q3"]


def test_a_paused_queue_waits():
    record.using(queue="q").enqueue("a")
    operations.pause_queue("q")
    assert drain() == 0
    operations.resume_queue("q")
    assert drain() == 1


def test_retries_move_the_next_attempt_and_keep_every_traceback(clock):
    sent = raising(ValueError("boom"), attempts=4, backoff=Fixed(100, 1000)).enqueue()
    due_at = sent.due_at
    for attempt, delay in enumerate([100, 1000, 1000], 1):
        assert drain() == 1 and fate(sent) == ("pending", "", attempt)
        waits = (sent.next_attempt_at - clock.now()).total_seconds()
        assert 0.75 * delay <= waits <= 1.25 * delay and sent.due_at == due_at
        clock.advance(waits - 0.001)
        assert drain() == 0
        clock.advance(0.001)
    drain()
    assert fate(sent) == ("dead", "attempts-exhausted", 4) and "ValueError: boom" in sent.error
    assert ["in handler" in each["traceback"] for each in sent.history] == [True] * 4


def test_exponential_backoff_is_jittered_and_capped():
    assert len({Exponential()(1) for _ in range(5)}) == 5
    assert all(45 <= Exponential()(3) <= 75 for _ in range(100))
    assert all(2700 <= Exponential()(2000) <= 3600 for _ in range(100))


@pytest.mark.parametrize(
    ("error", "options", "expected", "waits"),
    [
        (Retry(after=7), {"retry_on": KeyError}, ("pending", "", 1), 7),
        (Retry(8), {}, ("pending", "", 1), 8),
        (Retry("busy", after=9), {}, ("pending", "", 1), 9),
        (Retry(), {"backoff": lambda attempt: timedelta(hours=attempt)}, ("pending", "", 1), 3600),
        (Retry(after=7), {"attempts": 1}, ("dead", "attempts-exhausted", 1), 0),
        (Snooze(after=timedelta(seconds=9)), {"attempts": 1}, ("pending", "", 0), 9),
        (GiveUp("no"), {}, ("dead", "gave-up", 1), 0),
        (ValueError(), {"retry_on": (KeyError, OSError)}, ("dead", "gave-up", 1), 0),
        (Snooze(after="soon"), {"backoff": lambda attempt: 3}, ("pending", "", 1), 3),
    ],
)
def test_what_a_handler_may_raise(clock, error, options, expected, waits):
    sent = raising(error, **options).enqueue()
    drain()
    assert (fate(sent), (sent.next_attempt_at - clock.now()).total_seconds()) == (expected, waits)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(1),
        GeneratorExit(),
        asyncio.CancelledError(),
        Unprintable(),
        ValueError("\x00 \ud800 😀 %s"),
        ValueError("x" * 5_000_000),
        ExceptionGroup("many", [ValueError()] * 1000),
    ],
    ids=lambda error: type(error).__name__,
)
def test_any_error_is_stored_bounded(error):
    sent = raising(error, attempts=1).enqueue()
    drain(on_error=lambda *args: None)
    named = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    assert fate(sent)[0] == "dead" and sent.error_type == type(named).__name__
    assert 0 < len(sent.error) < 8100


def test_attempt_2000_has_a_capped_backoff_and_a_bounded_history(clock):
    sent = raising(ValueError(), attempts=5000).enqueue()
    Job.objects.update(attempts=1940)
    for _ in range(60):
        clock.advance(3600)
        drain(on_error=lambda *args: None)
    assert fate(sent) == ("pending", "", 2000) and len(sent.history) == 50


def test_a_backoff_that_fails_falls_back(clock, caplog):
    sent = raising(ValueError(), backoff=lambda attempt: 1 / 0).enqueue()
    drain()
    assert fate(sent) == ("pending", "", 1) and "has a backoff that failed" in caplog.text


def test_a_failed_query_does_not_spoil_the_tests_transaction():
    sent = job(attempts=1)(lambda: connection.cursor().execute("SELECT nonsense")).enqueue()
    drain()
    assert fate(sent)[0] == "dead"


def test_replay_keeps_the_id_and_the_idempotency_key_and_calls_on_failure_each_time():
    seen, mourned = [], []

    @job
    def mourn(job_id):
        mourned.append(job_id)

    @job(attempts=2, backoff=Fixed(0), on_failure=mourn)
    def flaky(ctx):
        seen.append((ctx.attempt, ctx.idempotency_key))
        raise ValueError

    sent = flaky.enqueue()
    assert not sent.replay()
    drain()
    assert sent.replay() and (sent.state, sent.attempts) == ("pending", 0)
    drain()
    assert seen == [(1, seen[0][1]), (2, seen[0][1])] * 2 and mourned == [sent.id] * 2


@pytest.mark.parametrize("by_instant", [False, True])
def test_a_job_not_started_in_time_expires(clock, by_instant):
    mourned = []
    late = job(name="late", on_failure=job(lambda job_id: mourned.append(job_id)))(lambda: 1 / 0)
    expires = clock.now() + timedelta(seconds=15) if by_instant else 5
    sent = late.using(delay=10, expires=expires).enqueue()
    clock.advance(15)
    drain()
    assert (fate(sent), mourned) == (("cancelled", "expired", 0), [sent.id])


def test_a_job_that_started_in_time_may_retry_past_its_expiry(clock):
    sent = raising(Retry(after=60), attempts=2).using(expires=5).enqueue()
    drain()
    clock.advance(60)
    drain()
    assert fate(sent) == ("dead", "attempts-exhausted", 2)


def test_a_timeout_spends_the_attempt_whatever_is_returned_and_rolls_back(clock):
    @job(atomic=True, timeout=100)
    def slow():
        note("slow")
        clock.advance(10)
        return "too late"

    sent = slow.using(timeout=10, attempts=1).enqueue()
    drain()
    assert (fate(sent), sent.result, keys()) == (("dead", "attempts-exhausted", 1), None, [])
    assert sent.error_type == "TimeoutError"


def test_an_unknown_name_waits_for_new_code_and_spends_nothing():
    sent = enqueue("brand.new", {"key": "a"})
    assert drain() == 0 and fate(sent) == ("pending", "", 0)
    assert Worker([job(name="newer", aliases=["brand.new"])(lambda key: note(key))]).run_once() == 1
    assert keys() == ["a"]


@pytest.mark.parametrize("stored", ['{"gone": 1}', "[1]", "{not json"])
def test_stored_arguments_that_no_longer_fit_retry_and_then_say_so(clock, stored):
    sent = job(attempts=2, retry_on=KeyError)(lambda: None).enqueue()
    Job.objects.update(payload_json=stored)
    drain()
    assert fate(sent) == ("pending", "", 1)
    clock.advance(60)
    drain()
    assert fate(sent) == ("dead", "invalid-payload", 2)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_result_that_cannot_be_stored_raises_when_it_is_read(caplog, atomic):
    sent = job(atomic=atomic)(lambda: {"a": object()}).enqueue()
    drain()
    assert fate(sent) == ("done", "", 1)
    with pytest.raises(InvalidPayload, match="'a' is of type object"):
        _ = sent.result
    assert "with no result kept" in caplog.text


def test_a_coroutine_from_a_plain_function_is_an_error_and_not_a_success():
    sent = job(attempts=1)(lambda: asyncio.sleep(0)).enqueue()
    drain()
    assert fate(sent)[0] == "dead" and "returned a coroutine" in sent.error


def test_mark_done_needs_a_transaction_of_the_handlers_own():
    sent = job(attempts=1)(lambda ctx: ctx.mark_done()).enqueue()
    drain()
    assert fate(sent)[0] == "dead" and "inside transaction.atomic" in sent.error


def test_an_undiscovered_job_is_warned_of_once(caplog):
    stray = job(name="stray")(lambda: None)
    stray.enqueue(), stray.enqueue(), record.enqueue("a")
    [warning] = caplog.messages
    assert "Import it from tests.enqueueing.test_jobs in the tasks module" in warning


def test_job_defaults_yield_to_the_declaration(settings):
    settings.ZMSCHED = {"JOB_DEFAULTS": {"queue": "slow", "attempts": 1, "priority": 3}}
    sent = raising(ValueError(), priority=4).enqueue()
    drain()
    assert (sent.queue, sent.priority, fate(sent)[0]) == ("slow", 4, "dead")
    assert enqueue("elsewhere").queue == "slow"


def test_wait_times_out():
    with pytest.raises(TimeoutError, match="still pending"):
        record.enqueue("a").wait(0.01)


def test_enqueue_many_streams_and_counts_the_new(monkeypatch):
    monkeypatch.setattr(inserts, "CHUNK", 10)
    record.using(dedupe_key="7").enqueue("first")

    def jobs():
        for number in range(35):
            # Those with a key wait in a spool until the end.
            assert number // 2 - Job.objects.filter(dedupe_key=None).count() <= 5
            yield record.using(dedupe_key=str(number % 30) if number % 2 else None).prepare("n")

    assert enqueue_many(jobs()) == 32 == Job.objects.count() - 1
    assert enqueue_many([]) == 0


def test_enqueue_many_stores_all_or_none(monkeypatch):
    monkeypatch.setattr(inserts, "CHUNK", 2)
    with pytest.raises(ValueError, match="the result of a job's prepare"):
        enqueue_many([*(record.prepare("a") for _ in range(5)), "oops"])
    assert enqueued() == []


tenant = contextvars.ContextVar("tenant", default=None)


class Tenants:
    def on_enqueue(self, prepared):
        prepared.metadata["tenant"] = tenant.get()

    @contextmanager
    def around(self, ctx):
        tenant.set(ctx.metadata["tenant"])
        depth = len(connection.atomic_blocks)
        try:
            yield
        except ValueError:
            note("swallowed", len(connection.atomic_blocks) - depth)


def test_middleware_carries_a_value_and_is_outside_atomic(settings):
    settings.ZMSCHED = {"MIDDLEWARE": ["tests.enqueueing.test_jobs.Tenants"]}

    @job(atomic=True, attempts=1)
    def fails():
        raise ValueError(f"for {tenant.get()}")

    sent = contextvars.copy_context().run(lambda: tenant.set("acme") and fails.enqueue())
    drain()
    assert fate(sent)[0] == "dead" and "for acme" in sent.error
    assert (keys(), tenant.get()) == (["swallowed"], None)


def test_pruning_spares_the_unfinished_and_held_keys(clock):
    done, keyed = record.enqueue("a"), record.using(dedupe_key="k").enqueue("b")
    dead, far = raising(GiveUp()).enqueue(), record.using(delay=timedelta(days=999)).enqueue("c")
    drain()

    def left_after(days):
        clock.advance(timedelta(days=days))
        list(pruning.prune())
        return enqueued()

    assert left_after(6.9) == [done, keyed, dead, far]
    assert left_after(0.1) == [keyed, dead, far]
    assert left_after(82.9) == [keyed, dead, far]
    assert left_after(0.1) == [far]


def test_queues_that_empty_and_fill_again_do_not_starve_another(db):
    order = []

    @job
    def hop(left):
        order.append("hop")
        if left:
            hop.using(queue="ab"[left % 2]).enqueue(left - 1)

    bill = job(name="bill", queue="billing")(lambda: order.append("bill"))
    bill.enqueue(), bill.enqueue(), bill.enqueue(), hop.using(queue="b").enqueue(8)
    drain()
    assert order[:6].count("bill") == 3
