"""Anything of the user's may raise, and any thread may die. The harm ends at one job."""

import ctypes
import logging
import threading
from collections import Counter

import pytest
from django.db import connection

from django_zmsched import (
    DatabaseLeaseStore,
    Fixed,
    Limit,
    Retry,
    Runtime,
    Scheduler,
    Worker,
    cron,
    enqueue_many,
    job,
    signals,
)
from django_zmsched.clock import SYSTEM
from django_zmsched.execution.runners.resources import Resources
from django_zmsched.models import Job, Run
from django_zmsched.runtime.loop import Duty, Loop, Outage
from django_zmsched.runtime.scheduler import pool
from tests.app.tasks import fail, record
from tests.support import attempts, parts
from tests.support.scenes import fresh
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)
ours = logging.getLogger("django_zmsched")


@pytest.fixture(autouse=True)
def _quick(settings):
    settings.ZMSCHED = {"POLL_INTERVAL": 0.1}


def explode(*args, **kwargs):
    raise SystemExit("in users' code")


def fails_three_times_and_goes_on(running, **options):
    failing = [fail.using(attempts=1).enqueue() for _ in range(3)]
    sound = record.enqueue("a")
    assert running(Worker([fail, record], concurrency=2, **options)).run_once() == 4
    assert [(fresh(each).reason, each.error_type) for each in failing] == [
        ("attempts-exhausted", "ValueError")
    ] * 3
    assert fresh(sound).state == "done"


@pytest.fixture
def record_factory():
    original = logging.getLogRecordFactory()
    yield original
    logging.setLogRecordFactory(original)


def test_a_record_factory_may_set_the_fields_that_we_set(running, record_factory, caplog):
    def factory(*args, **kwargs):
        made = record_factory(*args, **kwargs)
        made.correlation_id = made.job_id = made.task_name = "theirs"
        return made

    logging.setLogRecordFactory(factory)
    fails_three_times_and_goes_on(running)
    assert [each.task_name for each in caplog.records if each.exc_info] == ["fail"] * 3


@pytest.mark.once
@pytest.mark.parametrize("part", ["factory", "filter", "handler"])
def test_logging_that_raises_loses_neither_the_job_nor_the_line(
    running, record_factory, monkeypatch, capsys, part
):
    handler = logging.Handler()
    handler.emit = explode
    if part == "factory":
        logging.setLogRecordFactory(explode)
    else:
        monkeypatch.setattr(ours, f"{part}s", [explode if part == "filter" else handler])
    fails_three_times_and_goes_on(running)
    assert capsys.readouterr().err.count("and is dead: attempts-exhausted (logging this") == 3


@pytest.mark.once
def test_an_observer_and_a_receiver_that_exit(running):
    signals.task_failed.connect(explode)
    try:
        fails_three_times_and_goes_on(running, on_error=explode)
    finally:
        signals.task_failed.disconnect(explode)


class Unprintable(Exception):
    __str__ = __repr__ = explode


class Undecided(Retry):
    after = property(explode, lambda self, value: None)


class Unlistable(dict):
    items = explode


def raises(error):
    raise error


@pytest.mark.once
@pytest.mark.parametrize(
    ("handler", "options", "error_type"),
    [
        (lambda n: raises(Unprintable()), {}, "Unprintable"),
        (lambda n: raises(Undecided()), {}, "SystemExit"),
        (lambda n: Unlistable(a=1), {}, "SystemExit"),
        (lambda n: 1 / 0, {"backoff": explode}, "ZeroDivisionError"),
        (lambda n: None, {"limit": Limit("l", key="{n:c}", running=1)}, "InvalidPayload"),
    ],
    ids=["its text", "its delay", "a result", "a backoff", "a limit's key"],
)
def test_other_code_of_the_users_that_raises(running, handler, options, error_type):
    task = job(name="odd", **{"backoff": Fixed(60), **options})(handler)
    odd, sound = task.enqueue(1), record.enqueue("a")
    Job.objects.filter(pk=odd.pk).update(payload_json='{"n": 99999999999}')
    running(Worker([task, record], concurrency=1)).run_once()
    assert (fresh(odd).state, odd.attempts, odd.error_type) == ("pending", 1, error_type)
    assert fresh(sound).state == "done"


@pytest.mark.parametrize("step", ["before_handler", "after_handler"])
def test_a_slot_that_fails_in_our_own_code_loses_no_job(running, monkeypatch, step):
    original, calls = getattr(Resources, step), []

    def flaky(self, *args, **kwargs):
        calls.append(self)
        return explode() if len(calls) == 1 else original(self, *args, **kwargs)

    monkeypatch.setattr(Resources, step, flaky)
    sent = [record.enqueue(key) for key in "ab"]
    assert running(Worker([record], concurrency=1)).run_once() == 2
    assert [(fresh(each).state, each.attempts) for each in sent] == [("done", 1)] * 2


@pytest.mark.once
def test_every_thread_is_killed_and_the_work_goes_on(running):
    @job(attempts=5, backoff=Fixed(0), retry_on=BaseException, timeout=60)
    async def asynchronous():
        pass

    before = set(threading.enumerate())
    fired = []
    every_second = cron("* * * * * *", runs="once-per-cluster")(lambda: fired.append(1))
    scheduler = Scheduler([every_second], leases=DatabaseLeaseStore(), lease=3)
    worker = Worker([record, asynchronous], concurrency=2, lease=3)
    running(Runtime(schedulers=[scheduler], workers=[worker])).start()
    asynchronous.enqueue().wait(30), record.enqueue("a").wait(30)
    killed = {each.name: each for each in set(threading.enumerate()) - before}
    for thread in set(threading.enumerate()) - before:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
        )

    assert {"zmsched-slot", "zmsched-claim", "zmsched-result", "zmsched-heartbeat"} <= killed.keys()
    sent = [record.using(delay=0.1).enqueue("a") for _ in range(4)] + [asynchronous.enqueue()]
    assert [each.wait(30).state for each in sent] == ["done"] * 5
    count = len(fired)
    until(lambda: len(fired) > count)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, GeneratorExit])
def test_a_loop_that_is_killed_amid_a_read_leaves_no_lock_behind(error):
    def killed(execute, *args):
        execute(*args)
        raise error

    def read():
        loop_made.wait(30)
        loop.stop()
        with connection.execute_wrapper(killed):
            list(Job.objects.all())

    enqueue_many(record.prepare("a") for _ in range(3))
    loop_made = threading.Event()
    loop = Loop("reader", [Duty("reading", read)], clock=SYSTEM, lease=3, outage=Outage())
    loop_made.set()
    loop.join(30)
    assert isinstance(loop.error, error)
    assert Job.objects.update(priority=1) == 3


def test_claims_that_were_handed_back_are_not_counted_as_started(running, monkeypatch):
    attempts.claim_ahead(monkeypatch, 10)

    @job(priority=1)
    def first():
        until(lambda: Job.objects.filter(state="pending", token=2).count() == 5)
        monkeypatch.undo()

    first.enqueue(), enqueue_many(record.prepare("a") for _ in range(5))
    monkeypatch.setattr("django_zmsched.runtime.worker.claimer.Claimer._allowance", offers_once())
    assert running(Worker([first, record], concurrency=1)).run_once() == 6


def offers_once():
    offers = iter([6])
    return lambda self: next(offers, 0)


@pytest.mark.parametrize("runs", ["once-per-cluster", "once-per-replica"])
def test_runs_that_are_due_together_share_a_few_threads_and_all_happen(running, clock, runs):
    release, threads = threading.Event(), []

    def task():
        threads.append(threading.current_thread())
        release.wait(30)

    many = [cron("@hourly", runs=runs, name=str(n))(lambda: task()) for n in range(50)]
    scheduler = running(parts.scheduler(many, leases=DatabaseLeaseStore(), lease=7200))
    scheduler.start()
    clock.advance(3600)
    until(lambda: len(threads) == pool.AT_A_TIME and len(scheduler.running()) == 50)
    release.set()
    until(lambda: len(threads) == 50 and not Run.objects.filter(finished_at=None))
    assert len(set(threads)) == pool.AT_A_TIME
    outcomes = Counter(Run.objects.values_list("outcome", flat=True))
    assert outcomes == ({"done": 50} if runs == "once-per-cluster" else {})
