"""Leases, their loss, and the fence."""

import threading
from datetime import timedelta
from unittest.mock import Mock

import pytest
from django.db import OperationalError, connection, transaction
from django.db.transaction import TransactionManagementError

from django_zmsched import (
    DatabaseLeaseStore,
    LeaseLost,
    LeaseStore,
    Runtime,
    Scheduler,
    Worker,
    cron,
    job,
)
from django_zmsched.models import Lease, Run
from django_zmsched.store.schedules import runs
from tests.app.models import Effect
from tests.app.tasks import record
from tests.runtime.test_scheduler import Probe, at, history, step
from tests.support import parts
from tests.support.threads import in_thread
from tests.support.waiting import until

MINUTE = timedelta(minutes=1)


@pytest.fixture
def probe(running, clock):
    return Probe(running)


class MemoryLeases:
    def __init__(self):
        self.holders, self.renewals, self.answer = {}, 0, True

    def acquire(self, key, holder, ttl):
        return self.holders.setdefault(key, holder) == holder

    def renew(self, key, holder, ttl):
        self.renewals += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    def release(self, key, holder):
        self.holders.pop(key, None)


def test_the_database_store(db, clock):
    store = DatabaseLeaseStore()
    assert isinstance(store, LeaseStore)
    assert store.acquire("k", "a", MINUTE) and store.acquire("K", "b", MINUTE)
    assert not store.acquire("k", "b", MINUTE) and not store.renew("k", "b", MINUTE)
    store.release("k", "b")
    clock.advance(59)
    assert store.renew("k", "a", MINUTE)
    clock.advance(59)
    assert not store.acquire("k", "b", MINUTE)
    clock.advance(1)
    assert store.acquire("k", "b", MINUTE) and not store.renew("k", "a", MINUTE)
    store.release("k", "b")
    assert not store.renew("k", "b", MINUTE) and store.acquire("k", "a", MINUTE)


def started(probe, clock, body, **options):
    scheduler = probe.replica("0 * * * *", body, timeout=None, **options)
    scheduler.start()
    clock.advance(3600)
    until(lambda: probe.fired)
    return scheduler


def test_a_long_run_is_renewed_every_third_of_the_lease(probe, clock):
    leases = MemoryLeases()
    scheduler = started(probe, clock, lambda ctx: ctx.signal.wait(1000), leases=leases)
    for renewals in range(1, 6):
        clock.advance(20)
        until(lambda: leases.renewals == renewals)  # noqa: B023
    assert history() == [("running", 1)]
    scheduler.shutdown(0)
    assert (leases.holders, history(), probe.errors) == ({}, [("lost", 1)], [])


@pytest.mark.parametrize(("resume_after", "instants"), [(4000, 2), (None, 1)])
def test_a_refused_renewal_aborts_and_disables(probe, clock, settings, resume_after, instants):
    settings.ZMSCHED = {"RESUME_AFTER": resume_after}
    leases, reasons, waiting = MemoryLeases(), [], threading.Event()

    def body(ctx):
        if leases.answer is True and not reasons:
            waiting.set()
            ctx.signal.wait(1000)
            reasons.append(ctx.signal.reason)

    scheduler = started(probe, clock, body, leases=leases)
    assert waiting.wait(30)
    leases.answer = False
    clock.advance(20)
    until(lambda: not leases.holders)
    assert reasons == ["lease-lost"] and [type(each) for each in probe.errors] == [LeaseLost]
    scheduler.shutdown()
    step(clock, 3580, scheduler)
    assert probe.fired == [at("11:00")]
    step(clock, 3600, scheduler)
    assert probe.fired == [at("11:00"), at("13:00")][:instants]


def test_failing_renewals_lose_the_lease_only_when_it_would_run_out(probe, clock):
    leases = MemoryLeases()
    leases.answer = ConnectionError()
    started(probe, clock, lambda ctx: ctx.signal.wait(1000), leases=leases)
    clock.advance(40)
    until(lambda: leases.renewals >= 2)
    assert probe.errors == []
    clock.advance(20)
    until(lambda: history() == [("lost", 1)])
    assert [type(each) for each in probe.errors] == [LeaseLost]


def test_a_renewal_that_hangs_still_loses_the_lease_in_time(running):
    leases, release, reasons = MemoryLeases(), threading.Event(), []
    leases.renew = lambda *args: release.wait(30)

    @cron("* * * * * *", runs="once-per-cluster")
    def task(ctx):
        ctx.signal.wait(30)
        reasons.append(ctx.signal.reason)

    running(Scheduler([task], leases=leases, lease=0.6, on_error=lambda *args: None)).start()
    until(lambda: reasons)
    release.set()
    assert reasons == ["lease-lost"]


def test_a_store_that_is_down_is_logged_once_and_stops_no_stored_schedule(probe, clock, caplog):
    leases = MemoryLeases()
    leases.acquire = lambda *args: 1 / 0
    scheduler = probe.replica("* * * * *", leases=leases)
    record.schedule("t", cron="* * * * *", payload={"key": "a"})
    step(clock, 60, scheduler, scheduler)
    assert (history(), caplog.messages) == ([("enqueued", 1)], ["The lease store failed for task"])
    del leases.acquire
    step(clock, 1, scheduler)
    assert probe.fired == [at("10:01")]


def frozen(probe, clock, before, after, **options):
    """Starts a run whose replica then neither beats nor renews."""
    thaw, reached = threading.Event(), threading.Event()

    def body(ctx):
        before(ctx)
        reached.set()
        thaw.wait(30)
        after(ctx)

    scheduler = probe.replica("* * * * *", body, build=parts.scheduler, **options)
    clock.advance(60)
    ticking = in_thread(scheduler.tick)
    reached.wait(30)
    scheduler.heartbeat.lock.acquire()

    def resume():
        thaw.set()
        until(lambda: not scheduler.running())
        scheduler.heartbeat.lock.release()
        ticking.result()

    return resume


def write(ctx):
    Effect.objects.create(key=ctx.scheduled_for.strftime("%M"))


def effects():
    return sorted(Effect.objects.values_list("key", flat=True))


def test_a_superseded_run_cannot_pass_its_fence(probe, clock):
    def fenced(ctx):
        with transaction.atomic():
            write(ctx)
            ctx.fence()

    resume = frozen(probe, clock, lambda ctx: None, fenced)
    step(clock, 60, probe.replica("* * * * *", fenced))
    resume()
    assert (effects(), history()) == (["02"], [("lost", 1), ("done", 1)])
    assert [type(each) for each in probe.errors] == [LeaseLost]


@pytest.mark.only("postgresql", "mysql")
def test_an_atomic_run_that_was_frozen_past_its_lease_cannot_commit(probe, clock):
    resume = frozen(probe, clock, write, lambda ctx: None, atomic=True)
    step(clock, 60, probe.replica("* * * * *", write, atomic=True))
    resume()
    assert (effects(), history()) == (["02"], [("lost", 1), ("done", 1)])


@pytest.mark.only("postgresql", "mysql")
def test_a_fence_holds_off_a_takeover_and_blocks_neither_it_nor_renewal(probe, clock):
    resume = frozen(probe, clock, lambda ctx: (write(ctx), ctx.fence()), write, atomic=True)
    assert DatabaseLeaseStore().renew("task", Lease.objects.get().holder, MINUTE)
    step(clock, 60, probe.replica("* * * * *", write, atomic=True))
    resume()
    assert (effects(), history()) == (["01", "01"], [("done", 1), ("still-running", 1)])


def test_a_forced_release_fences_the_holder(probe, clock):
    def fenced(ctx):
        with transaction.atomic():
            ctx.fence()
            write(ctx)

    resume = frozen(probe, clock, lambda ctx: None, fenced)
    assert runs.force_release("task", Lease.objects.get().holder)
    resume()
    assert (effects(), history()) == ([], [("lost", 1)])


def test_the_run_of_a_dead_replica_is_marked_lost_without_a_next_instant(probe, clock):
    resume = frozen(probe, clock, lambda ctx: None, lambda ctx: None)
    step(clock, 61, probe.replica("@yearly", name="bystander"))
    assert Run.objects.get().outcome == "lost"
    resume()


def test_an_atomic_run_rolls_back_on_error_and_on_timeout(probe, clock):
    def body(ctx):
        write(ctx)
        assert connection.in_atomic_block
        clock.advance(6) if ctx.scheduled_for.minute == 1 else 1 / 0

    scheduler = probe.replica("* * * * *", body, atomic=True, timeout=5)
    step(clock, 60, scheduler)
    step(clock, 54, scheduler)
    assert (effects(), history()) == ([], [("timed-out", 1), ("failed", 1)])


def test_a_fence_outside_a_transaction_raises(probe, clock):
    step(clock, 60, probe.replica("* * * * *", lambda ctx: ctx.fence()))
    assert [type(each) for each in probe.errors] == [TransactionManagementError]


def test_another_store_is_renewed_while_the_database_is_down(running, monkeypatch):
    leases, holding, signals = MemoryLeases(), threading.Event(), []

    @job
    def hold(ctx):
        holding.set()
        ctx.signal.wait(30)

    @cron("* * * * * *", runs="once-per-cluster")
    def task(ctx):
        signals.append(ctx.signal)
        ctx.signal.wait(30)

    hold.enqueue()
    scheduler, worker = Scheduler([task], leases=leases, lease=1.5), Worker([hold], lease=1.5)
    running(Runtime(schedulers=[scheduler], workers=[worker])).start()
    [signal] = until(lambda: holding.is_set() and signals)
    with monkeypatch.context() as down:
        for query in ("replicas.beat", "jobs.claims.revoked", "schedules.runs.superseded"):
            down.setattr(f"django_zmsched.store.{query}", Mock(side_effect=OperationalError))
        renewals = leases.renewals
        until(lambda: leases.renewals > renewals + 3 or signal.aborted)
    assert not signal.aborted
