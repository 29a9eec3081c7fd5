"""What pruning costs, and the option `keep`."""

import threading
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection, transaction

from django_zmsched import DatabaseLeaseStore, Scheduler, Worker, batch, bulk_job, job
from django_zmsched.models import Job, Memo, NameSample
from django_zmsched.runtime.pruner import Pruner
from django_zmsched.store import db, memos, pruning
from django_zmsched.testing import drain
from tests.support import parts
from tests.support.costs import rows_read
from tests.support.scenes import fresh
from tests.support.waiting import until

DAY = timedelta(days=1)
pytestmark = pytest.mark.django_db(transaction=True)


def declared(**options):
    return job(name="task", **options)(lambda n=0: n)


def after(clock, time):
    clock.advance(time)
    list(pruning.prune())
    return Job.objects.count()


def work_of(function):
    """Count PostgreSQL's rows, or the thousands of steps of SQLite's virtual machine."""
    if connection.vendor == "postgresql":
        return rows_read(function)
    steps = []
    connection.connection.set_progress_handler(lambda: steps.append(1), 1000)
    try:
        function()
    finally:
        connection.connection.set_progress_handler(None, 0)
    return len(steps)


@pytest.mark.only("postgresql", "sqlite")
@pytest.mark.parametrize("analysed", [False, True])
def test_each_child_of_a_live_parent_costs_a_pass_the_same_however_many_there_are(
    clock, monkeypatch, analysed
):
    if connection.vendor == "sqlite":
        # SQLite scans a table that is only a few times longer than a list of ids.
        monkeypatch.setattr(db, "BATCH", 50)
    child = bulk_job(lambda items: None, name="child", size=5000)

    @job(name="parent")
    def parent(ctx, count):
        ctx.gather("all", map(child.prepare, range(count)))
        ctx.receive("never")

    def work_for_each(count):
        child.prepare(0), parent.enqueue(count), drain(), clock.advance(8 * DAY)
        if analysed:
            db.execute("ANALYZE")
        work, kept = work_of(lambda: list(pruning.prune())), Job.objects.count()
        return work / kept, kept

    (few, _), (many, kept) = map(work_for_each, (1000, 4000))
    assert many <= 1.3 * few and kept == 5002


def test_a_part_that_fails_does_not_keep_the_others_from_being_pruned(clock, monkeypatch):
    def cancelled(*args):
        raise OperationalError("canceling statement")

    declared().enqueue(), drain(), memos.keep("old"), clock.advance(8 * DAY)
    monkeypatch.setattr(pruning, "_delete_jobs", cancelled)
    pruner = Pruner()
    with pytest.raises(OperationalError):
        pruner.poll()
    while pruner.poll() < 1:
        pass
    assert not Memo.objects.exists()


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("days", [1, 30])
def test_keep_stands_in_for_the_retention_of_done_jobs(clock, days, atomic):
    declared(keep=days * DAY, atomic=atomic).enqueue(), drain()
    assert (after(clock, days * DAY - timedelta(seconds=1)), after(clock, 1)) == (1, 0)


def test_keep_can_be_a_default_and_a_job_can_go_back_to_the_retention(clock, settings):
    settings.ZMSCHED = {"JOB_DEFAULTS": {"keep": 0}}
    declared().enqueue(), job(name="usual", keep=None)(lambda: None).enqueue(), drain()
    assert after(clock, 0) == 1 and Job.objects.get().name == "usual"


def test_keep_does_not_apply_to_a_job_that_is_dead_or_cancelled(clock):
    task = job(name="task", keep=0, attempts=1)(lambda: 1 / 0)
    task.enqueue(), task.enqueue().cancel(), drain(on_error=lambda *args: None)
    assert after(clock, DAY) == 2


def test_a_job_stays_while_its_dedupe_key_is_in_force(clock):
    task = declared(keep=0, dedupe_for=DAY)
    task.using(dedupe_key="k").enqueue(), task.using(coalesce_key="k").enqueue(), drain()
    assert after(clock, DAY / 2) == 1 and not task.using(dedupe_key="k").enqueue().created
    assert after(clock, DAY / 2) == 0


def test_a_job_stays_while_its_parent_or_its_batch_needs_it(clock):
    task = declared(keep=0)
    parent = job(name="parent")(lambda ctx: [ctx.call("c", task.prepare(7)), ctx.sleep("s", 60)])
    then = job(name="then")(lambda ctx: [each.result for each in ctx.batch.jobs])
    sent = parent.enqueue()
    started = batch([task.prepare(1), task.prepare(2)], then=then.using(delay=60).prepare())
    drain()
    assert after(clock, 59) == 5
    clock.advance(1), drain()
    assert after(clock, 0) == 2 and fresh(sent).result == [7, None]
    assert Job.objects.get(pk=fresh(started).callback_id).result == [1, 2]


def test_an_interval_still_counts_from_the_end_of_a_job_that_is_not_kept(clock, running):
    starts, began = [], clock.now()

    @job(name="task", keep=0)
    def task():
        starts.append((clock.now() - began).total_seconds()), clock.advance(50)

    task.schedule("s", every=60)
    scheduler = running(Scheduler([task], leases=DatabaseLeaseStore()))
    while len(starts) < 3:
        scheduler.tick(), drain(), after(clock, 10)
    assert starts == [60, 170, 280] and after(clock, 0) == 1


@pytest.mark.parametrize("returns", [int, None])
def test_a_handler_that_goes_on_after_mark_done_is_not_harmed(running, clock, returns):
    marked, goes_on, aborted = threading.Event(), threading.Event(), []

    def handler(ctx) -> returns:
        with transaction.atomic():
            ctx.mark_done()
        marked.set(), goes_on.wait(30), aborted.append(ctx.signal.aborted)
        return returns and 7

    sent = (task := job(name="task", keep=0)(handler)).enqueue()
    (worker := running(parts.worker([task]))).start()
    assert marked.wait(30) and after(clock, 0) == (1 if returns else 0)
    worker.keep_hold(), goes_on.set()
    assert until(lambda: aborted) == [False] and (not returns or sent.wait(30).result == 7)


def test_with_keep_0_a_worker_deletes_the_row_within_seconds_and_the_charts_count_it(
    running, clock
):
    (worker := running(Worker([task := declared(keep=0)]))).start()
    assert task.enqueue(7).wait(30).result == 7
    began = clock.now()
    until(lambda: [clock.advance(0.1), not Job.objects.exists()][1])
    worker.shutdown()
    assert clock.now() - began < timedelta(seconds=30)
    assert {*NameSample.objects.values_list("name", "done")} == {("task", 1)}


@pytest.mark.parametrize("keep", [-1, "long", True])
def test_a_keep_that_is_no_duration_is_refused(keep):
    with pytest.raises(ImproperlyConfigured, match="keep must be"):
        declared(keep=keep).enqueue()
