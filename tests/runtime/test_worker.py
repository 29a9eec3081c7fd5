"""A worker with its real threads."""

import asyncio
import contextvars
import threading
from collections import Counter
from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.db.backends.signals import connection_created
from django.utils import timezone, translation

from django_zmsched import (
    DatabaseLeaseStore,
    Fixed,
    Runtime,
    Scheduler,
    Worker,
    cron,
    enqueue_many,
    job,
)
from django_zmsched.clock import current as current_clock
from django_zmsched.models import Job, Replica, Sample
from django_zmsched.runtime.loop import Duty, Loop, Outage
from django_zmsched.runtime.worker.intake import Intake
from django_zmsched.store import replicas
from django_zmsched.store.jobs import claims
from django_zmsched.store.vendors.state import state_of
from tests.app.models import Effect
from tests.app.tasks import note, record
from tests.support import parts
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _quick(settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.1}


@pytest.fixture
def work(running):
    def start(*tasks, **options):
        worker = running(Worker(tasks, **options))
        worker.start()
        return worker

    return start


def states():
    return Counter(Job.objects.values_list("state", flat=True))


def test_sync_and_async_jobs_each_run_once(running):
    seen = []

    @job
    async def asynchronous(number):
        seen.append(number)

    synchronous = job(lambda number: seen.append(number))
    enqueue_many((synchronous, asynchronous)[n // 7 % 2].prepare(n) for n in range(3000))
    assert running(Worker([synchronous, asynchronous])).run_once() == 3000
    assert (sorted(seen), states()) == (list(range(3000)), {"done": 3000})
    assert not Replica.objects.exists()
    assert sum(each.done for each in Sample.objects.all()) == 3000


def test_async_handlers_share_a_loop_and_their_orm_calls_run_side_by_side(running):
    together, loops = threading.Barrier(3, timeout=30), set()

    @job
    async def handler():
        loops.add(asyncio.get_running_loop())
        await sync_to_async(together.wait)()
        await Effect.objects.acreate(key="a")

    enqueue_many(handler.prepare() for _ in range(6))
    running(Worker([handler], concurrency=3)).run_once()
    assert (states(), len(loops), Effect.objects.count()) == ({"done": 6}, 1, 6)


def test_concurrency_of_the_worker_and_of_a_queue(work, settings):
    settings.ZMSCHED = {"QUEUES": {"ocr": {"concurrency": 2}}}
    release, inside = threading.Event(), []

    @job
    def hold(queue):
        inside.append(queue)
        release.wait(30)

    enqueue_many(hold.using(queue=q).prepare(q) for q in ["ocr"] * 9 + ["a"] * 9 + ["unserved"])
    worker = work(hold, concurrency=6, queues=["ocr", " a"])
    until(lambda: len(inside) == 6)
    assert (Counter(inside), states()["running"]) == ({"ocr": 2, "a": 4}, 6)
    release.set()
    worker.run_once()
    assert states() == {"done": 18, "pending": 1}


LITTER = {
    "open atomic": lambda: (transaction.atomic().__enter__(), note("lost")),
    "autocommit off": lambda: (transaction.set_autocommit(False), note("lost")),
    "closed": lambda: (note("kept"), connection.close()),
    "closed underneath": lambda: (note("kept"), connection.connection.close()),
    "bad query": lambda: connection.cursor().execute("SELECT nonsense"),
}


@pytest.mark.parametrize("litter", LITTER)
@pytest.mark.parametrize("is_async", [False, True])
def test_the_next_job_finds_a_usable_connection(running, litter, is_async):
    def mess():
        LITTER[litter]()

    async def async_mess():
        await sync_to_async(mess)()

    first = job(name="mess", attempts=1)(async_mess if is_async else mess)
    messy, _ = first.enqueue(), record.enqueue("next")
    running(Worker([first, record], concurrency=1)).run_once()
    kept = litter.startswith("closed")
    assert [each.key for each in Effect.objects.order_by("pk")] == ["kept"] * kept + ["next"]
    assert messy.wait(0).state == ("done" if kept else "dead")


@pytest.mark.parametrize("is_async", [False, True])
def test_jobs_do_not_reconnect(running, is_async):
    opened = []

    def count(connection, **kwargs):
        opened.append(state_of(connection).role)

    async def write(key):
        await Effect.objects.acreate(key=key)

    handler = job(write) if is_async else record
    enqueue_many(handler.prepare("a") for _ in range(30))
    connection_created.connect(count)
    running(Worker([handler], concurrency=2)).run_once()
    # On MySQL, Django opens one more for each thread, to learn the server's version.
    assert Effect.objects.count() == 30 and 0 < opened.count("job") <= 4


@pytest.mark.parametrize("is_async", [False, True])
def test_debug_keeps_no_queries_from_one_job_to_the_next(running, settings, is_async):
    settings.DEBUG, kept = True, []

    def query():
        before = len(connection.queries)
        Effect.objects.exists()
        kept.append((before, len(connection.queries) > before))

    async def async_query():
        await sync_to_async(query)()

    handler = job(name="query")(async_query if is_async else query)
    enqueue_many(handler.prepare() for _ in range(5))
    running(Worker([handler], concurrency=1)).run_once()
    assert kept[1:] == [(0, True)] * 4


def test_debug_keeps_no_queries_from_one_turn_of_a_loop_to_the_next(transactional_db, settings):
    settings.DEBUG, kept = True, []

    def poll():
        before = len(connection.queries)
        Effect.objects.exists()
        kept.append((before, len(connection.queries) > before))
        return 0.01

    loop = Loop("test", [Duty("test", poll)], clock=current_clock(), lease=60, outage=Outage())
    try:
        until(lambda: len(kept) >= 5)
    finally:
        loop.stop(), loop.join(30)
    assert kept[1:5] == [(0, True)] * 4


@pytest.mark.parametrize("is_async", [False, True])
def test_nothing_leaks_between_jobs(running, is_async):
    variable, seen = contextvars.ContextVar("variable", default="clean"), []

    def dirty():
        seen.append(
            (variable.get(), translation.get_language(), timezone.get_current_timezone_name())
        )
        variable.set("dirty"), translation.activate("de"), timezone.activate("Asia/Tokyo")

    async def async_dirty():
        await sync_to_async(dirty)()

    handler = job(async_dirty if is_async else dirty)
    enqueue_many(handler.prepare() for _ in range(3))
    running(Worker([handler], concurrency=1)).run_once()
    assert seen == [("clean", "en-us", "UTC")] * 3


@pytest.mark.parametrize("how", ["raises", "swallows"])
def test_a_marker_that_is_rolled_back_is_retried(running, how):
    @job(backoff=Fixed(0))
    def pay(ctx):
        with transaction.atomic():
            note("paid", ctx.attempt)
            ctx.mark_done()
            if ctx.attempt == 1:
                1 / 0 if how == "raises" else transaction.set_rollback(True)
        return "receipt"

    sent = pay.enqueue()
    running(Worker([pay])).run_once()
    assert (sent.wait(0).attempts, sent.result, Effect.objects.get().detail) == (2, "receipt", "2")


@pytest.mark.parametrize("atomic", [False, True])
def test_an_error_after_the_marker_has_committed_leaves_the_job_done(running, atomic):
    @job(atomic=atomic, backoff=Fixed(0))
    def pay(ctx):
        with transaction.atomic():
            note("paid")
            transaction.on_commit(lambda: 1 / 0)
            ctx.mark_done()

    sent, errors = pay.enqueue(), []
    running(Worker([pay], on_error=lambda *args: errors.append(type(args[2])))).run_once()
    assert (sent.wait(0).state, Effect.objects.count(), errors) == ("done", 1, [ZeroDivisionError])


def test_a_timed_out_job_keeps_its_slot_and_claim_until_it_ends(work):
    release, runs, errors = threading.Event(), [], []

    @job(timeout=0.05, backoff=Fixed(0), attempts=2)
    def deaf(ctx):
        runs.append(ctx.attempt)
        if ctx.attempt == 1:
            release.wait(30)
            return ctx.signal.reason
        return "second"

    sent, waiting = deaf.enqueue(), record.enqueue("a")
    work(deaf, record, concurrency=1, on_error=lambda *args: errors.append(type(args[2])))
    until(lambda: Job.objects.get(pk=sent.pk).attempts == 1)
    assert (states(), runs) == ({"running": 1, "pending": 1}, [1])
    release.set()
    assert (sent.wait(30).result, sent.attempts, waiting.wait(30).state) == ("second", 2, "done")
    assert [each["event"] for each in sent.history] == ["timed-out"] and errors == [TimeoutError]


def test_an_async_job_is_cancelled_at_its_timeout(running):
    @job(timeout=0.05, attempts=1)
    async def slow():
        await asyncio.sleep(60)

    sent = slow.enqueue()
    running(Worker([slow])).run_once()
    assert (sent.wait(0).reason, sent.error_type) == ("attempts-exhausted", "TimeoutError")


def test_progress_shows_while_the_job_runs(work):
    release = threading.Event()
    reporting = job(lambda ctx: (ctx.progress(1, 3), release.wait(30)))
    sent = reporting.enqueue()
    work(reporting)
    until(lambda: Job.objects.get().progress == (1, 3))
    release.set()
    assert sent.wait(30).progress == (1, 3)


def test_a_delayed_job_starts_by_itself_and_not_early(work):
    work(record)
    sent = record.using(delay=0.3).enqueue("a").wait(30)
    assert sent.started_at >= sent.due_at


@pytest.mark.only("postgresql", "mysql")
def test_an_uncommitted_cancel_stalls_no_other_result(work):
    release = threading.Event()
    hold = job(lambda: release.wait(30))
    locked, *others = [hold.enqueue() for _ in range(4)]
    work(hold)
    until(lambda: states() == {"running": 4})
    with uncommitted(locked.cancel, commit=False):
        release.set()
        assert [each.wait(30).state for each in others] == ["done"] * 3
    assert (locked.wait(30).state, locked.attempts) == ("done", 1)


def test_slow_jobs_are_not_hoarded_and_an_urgent_one_goes_first(work, monkeypatch):
    turns, order = threading.Semaphore(0), []

    @job
    def task(kind):
        if kind != "quick":
            order.append(kind)
            turns.acquire(timeout=30)

    def hoarded():
        return Job.objects.filter(token__gt=0).count() > 202

    # A busy machine may run the quick ones too slowly for any to be claimed ahead.
    measured = Intake._pace_at
    monkeypatch.setattr(Intake, "_pace_at", lambda *given: measured(*given) if hoarded() else 100)
    enqueue_many(task.prepare(kind) for kind in ["quick"] * 200 + ["slow"] * 500)
    work(task, concurrency=2)
    until(lambda: hoarded() and states() == {"done": 200, "running": 2, "pending": 498})
    assert not Job.objects.filter(state="pending", attempts__gt=0).exists()
    task.using(priority=1).enqueue("urgent")
    turns.release()
    until(lambda: len(order) == 3)
    assert order[2] == "urgent"
    turns.release(1000)


def test_a_schedule_fires_though_every_slot_is_busy(running):
    release, fired = threading.Event(), threading.Event()
    hold = job(lambda: release.wait(30))
    enqueue_many(hold.prepare() for _ in range(3))
    task = cron("* * * * * *", runs="once-per-cluster")(lambda: states()["running"] and fired.set())
    scheduler = Scheduler([task], leases=DatabaseLeaseStore())
    runtime = running(Runtime(schedulers=[scheduler], workers=[Worker([hold], concurrency=1)]))
    runtime.start(), runtime.start()
    assert fired.wait(20) and Replica.objects.count() == 1
    release.set()
    runtime.shutdown(), runtime.shutdown()
    assert not Replica.objects.exists()


def begin_shutdown(busy_worker, *grace):
    """Return the future of a shutdown, once that has begun."""
    stopping = in_thread(busy_worker.shutdown, *grace)
    # While a job runs, only a shutdown makes `run_once()` return.
    in_thread(busy_worker.run_once).result(20)
    return stopping


def test_shutdown_waits_for_a_job_and_claims_no_other(work):
    started, release = threading.Event(), threading.Event()
    hold = job(lambda: started.set() or release.wait(30))
    hold.enqueue(), hold.enqueue()
    worker = work(hold, concurrency=1)
    assert started.wait(30)
    stopping = begin_shutdown(worker)
    release.set()
    stopping.result(30)
    assert states() == {"done": 1, "pending": 1}


@pytest.mark.parametrize("obedient", [True, False])
def test_work_handed_back_at_shutdown_spends_nothing(work, obedient):
    release, signals = threading.Event(), []

    @job
    def hold(ctx):
        signals.append(ctx.signal)
        ctx.signal.wait(30) if obedient else release.wait(30)

    sent = hold.enqueue()
    worker = work(hold, grace=60)
    until(lambda: signals)
    patient = begin_shutdown(worker, 3600)
    worker.shutdown(0)
    sent.refresh_from_db()
    assert (sent.state, sent.attempts, sent.crashes) == ("pending", 0, 0)
    assert signals[0].reason == "shutdown"
    release.set(), patient.result(30)


def test_a_longer_grace_is_not_granted(work):
    started = threading.Event()
    hold = job(lambda ctx: started.set() or ctx.signal.wait(3600))
    hold.enqueue()
    worker = work(hold, grace=0.05)
    assert started.wait(30)
    in_thread(worker.shutdown, 3600).result(30)
    assert states() == {"pending": 1}


def test_a_started_worker_follows_the_fake_clock_and_prunes(work, clock):
    sent = record.using(delay=timedelta(days=420)).enqueue("a")
    work(record)
    clock.advance(timedelta(days=420))
    assert sent.wait(30).finished_at == clock.now()
    clock.advance(timedelta(days=7))
    until(lambda: not Job.objects.exists())


def test_a_handler_may_enqueue_while_it_iterates(work):
    Effect.objects.bulk_create(Effect(key=str(number)) for number in range(40))

    @job
    def fan_out():
        for effect in Effect.objects.filter(detail="").iterator(chunk_size=5):
            record.using(dedupe_key=effect.key).enqueue("child", "x").wait(30)

    sent = fan_out.enqueue()
    work(fan_out, record)
    assert (sent.wait(60).attempts, states()) == (1, {"done": 41})


@pytest.mark.only("sqlite")
def test_waiting_for_the_write_lock_is_no_part_of_a_timeout(work, clock):
    slow = job(atomic=True, timeout=100, attempts=1)(lambda: clock.advance(40))
    enqueue_many(slow.prepare() for _ in range(8))
    work(slow, lease=3600).run_once()
    assert states() == {"done": 8}


@pytest.mark.only("postgresql")
def test_a_cut_connection_retries_an_atomic_job_whatever_its_retry_on(running):
    @job(atomic=True, retry_on=KeyError, backoff=Fixed(0))
    def pay(ctx):
        note("paid")
        if ctx.attempt == 1:
            kill = f"SELECT pg_terminate_backend({connection.connection.info.backend_pid}, 5000)"
            in_thread(lambda: connection.cursor().execute(kill)).result(30)

    sent = pay.enqueue()
    running(Worker([pay])).run_once()
    assert (sent.wait(0).state, sent.attempts, Effect.objects.count()) == ("done", 2, 1)


@pytest.mark.only("mysql")
def test_mysql_limits_idling_only_until_the_commit_or_the_end_of_the_handler(work):
    def limited():
        timeout = "idle_transaction_timeout" if connection.mysql_is_mariadb else "wait_timeout"
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT @@session.{timeout} <> @@global.{timeout}")
            return bool(cursor.fetchone()[0])

    @job(backoff=lambda attempt: 0)
    def pay(ctx):
        before = limited()
        with transaction.atomic():
            ctx.mark_done()
            during = limited()
            transaction.set_rollback(ctx.attempt == 1)
        return before, during, limited()

    sent = pay.enqueue()
    work(pay, concurrency=1)
    # MariaDB's limit has no effect outside a transaction.
    assert sent.wait(30).result == [False, True, connection.mysql_is_mariadb]


@pytest.mark.only("postgresql", "mysql")
def test_a_shutdown_waits_to_write_a_result_whose_row_is_locked(work):
    started, release = threading.Event(), threading.Event()
    hold = job(lambda: started.set() or release.wait(30))
    sent, worker = hold.enqueue(), work(hold)
    assert started.wait(30)
    with uncommitted(sent.cancel, commit=False):
        release.set()
        stopping = in_thread(worker.shutdown)
        with pytest.raises(TimeoutError):
            stopping.result(0.5)
    stopping.result(30)
    assert sent.wait(0).state == "done"


def test_a_replica_that_was_blocked_waits_a_lease_before_it_judges(db, clock):
    record.enqueue("a")
    replicas.beat(Replica(name="other"), 60, declare=True)
    claims.claim("other", "default", ["record"], 1)
    heartbeat = parts.heartbeat([record])
    clock.advance(120)
    heartbeat._beat_at -= 120
    for seconds, expected in [(0, "running"), (59, "running"), (1, "pending")]:
        clock.advance(seconds), heartbeat.poll()
        assert states() == {expected: 1}


def test_after_a_short_failover_a_replica_waits_a_lease_for_the_beats_that_were_lost(db, clock):
    heartbeat = parts.heartbeat([record])
    heartbeat.poll()
    Replica.objects.all().delete()
    record.enqueue("a")
    claims.claim("a live one whose row is lost too", "default", ["record"], 1)
    for seconds, expected in [(5, "running"), (59, "running"), (1, "pending")]:
        clock.advance(seconds), heartbeat.poll()
        assert states() == {expected: 1}
