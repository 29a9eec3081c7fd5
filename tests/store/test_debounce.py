from datetime import timedelta

import pytest
from django.db import transaction
from django.db.models import Q

from django_zmsched import (
    Fixed,
    InvalidOption,
    Limit,
    Worker,
    batch,
    bulk_job,
    enqueue,
    enqueue_many,
    job,
)
from django_zmsched.models import Job
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store import db
from django_zmsched.store.jobs import operations
from django_zmsched.testing import drain
from tests.support.costs import queries, statements
from tests.support.hands import HandWorker
from tests.support.scenes import fresh, ran
from tests.support.threads import in_thread, uncommitted
from tests.support.waiting import until

pytestmark = pytest.mark.django_db
versions = []


def index(ctx, version, tenant=1, fails=0):
    assert ctx.attempt > fails
    versions.append(version)


reindex = job(name="reindex", backoff=Fixed(600))(index)
edit = reindex.using(debounce_key="doc", delay=30, max_delay=300).enqueue


@pytest.fixture(autouse=True)
def _clear():
    versions.clear()


def test_each_burst_runs_once_with_its_last_arguments(clock):
    for burst in ([1, 2, 3], [4, 5]):
        sent = []
        for version in burst:
            sent.append(edit(version)), clock.advance(29), drain()
        assert [each.created for each in sent] == [True, *[False] * len(burst[1:])]
        assert sent[-1].payload == {"version": burst[-1]} and len({*sent}) == 1
        clock.advance(1), drain()
    assert versions == [3, 5]


def test_max_delay_counts_from_the_first_call_even_if_later_ones_leave_it_out(clock):
    edit(0)
    for version in range(1, 16):
        clock.advance(20), drain()
        reindex.using(debounce_key="doc", delay=30).enqueue(version)
    assert versions == [14]


def test_a_job_that_is_due_and_not_started_takes_the_arguments_too(clock):
    worker = HandWorker([reindex])
    edit(1), clock.advance(30), worker.service.housekeeping.do_all()
    assert edit(2).next_attempt_at == clock.now() + timedelta(seconds=30) and not worker.claim()
    clock.advance(1000), worker.service.housekeeping.do_all(), edit(3), worker.drain()
    assert versions == [3]


LIMITS = {
    "none": None,
    "a rate": Limit("api", rate="100/s"),
    "ordered by something else": Limit("book", key="{version}", ordered=True),
    "four": [Limit(name, running=5) for name in "abcd"],
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_call_after_the_start_makes_one_more_which_does_not_overlap(clock, limit):
    task = job(name="task", limit=LIMITS[limit], fair_by="{tenant}")(index)
    call, worker = task.using(debounce_key="doc", delay=0).enqueue, HandWorker([task], slots=8)
    call(1), task.using(debounce_key="another", delay=0).enqueue(0)
    running = worker.claim()
    assert len(running) == 2
    assert call(2).created and not call(3).created and not worker.claim()
    worker.finish(running), worker.drain()
    assert versions == [1, 0, 3]


@pytest.mark.parametrize("hurried", [False, True])
def test_a_retry_of_old_arguments_never_comes_after_the_new(clock, hurried):
    first = reindex.using(debounce_key="doc", delay=3600 * hurried).enqueue(1, fails=1)
    operations.hurry(Q(pk=first.pk))
    assert ran(first).attempts == 1
    edit(2), clock.advance(30)
    assert drain() == 0
    clock.advance(800), drain()
    assert versions == [1, 2]


BOOK = Limit("book", key="{version}", ordered=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"limit": BOOK}, {"limit": BOOK}),
        ({"limit": BOOK}, {}),
        ({}, {"limit": BOOK}),
        ({}, {"name": "new", "aliases": ["task"]}),
        ({"limit": BOOK}, {"name": "new", "aliases": ["task"], "limit": BOOK}),
    ],
    ids=["in two lines", "limit removed", "limit added", "renamed", "renamed, in two lines"],
)
@pytest.mark.parametrize("caller", ["old", "new"])
def test_calls_keep_their_order_in_two_lines_and_across_a_deploy(clock, before, after, caller):
    old, new = (job(**{"name": "task", "backoff": Fixed(600)} | e)(index) for e in (before, after))
    old.using(debounce_key="doc", delay=0).enqueue(1, fails=1), Worker([old]).run_once()
    {"old": old, "new": new}[caller].using(debounce_key="doc", delay=0).enqueue(2)
    for _ in range(3):
        Worker([new]).run_once(), clock.advance(800)
    assert versions == [1, 2]


def test_a_job_says_that_it_waits_for_an_earlier_call_in_another_line(clock):
    task = job(name="task", backoff=Fixed(600), limit=BOOK)(index)
    call = task.using(debounce_key="doc", delay=0).enqueue
    ran(call(1, fails=1))
    assert "earlier job with its debounce key" in timeline.explain(ran(call(2)), Cluster.read())


@pytest.mark.parametrize("together", [False, True])
def test_a_call_under_a_new_name_replaces_one_under_the_old(clock, together):
    renamed = job(name="new", aliases=["reindex"])(index).using(debounce_key="doc", delay=5)
    edit(1), enqueue_many([renamed.prepare(2)]) if together else renamed.enqueue(2)
    assert Job.objects.get().payload == {"version": 2}


def test_expiry_counts_from_the_last_call_if_the_job_was_overdue(clock):
    call = reindex.using(debounce_key="doc", delay=30, max_delay=300, expires=60).enqueue
    call(1), clock.advance(400), call(2), clock.advance(59), drain()
    assert versions == [2]


def test_every_way_to_enqueue_leaves_the_last_arguments(clock):
    prepare = reindex.using(debounce_key="doc", delay=1).prepare
    assert enqueue_many(map(prepare, range(5))) == 1
    assert Job.objects.get().payload == {"version": 4}
    made = batch([prepare(5), prepare(6)])
    enqueue("reindex", {"version": 7}, debounce_key="doc", delay=1, priority=3)
    clock.advance(1), drain()
    assert versions == [7] and fresh(made).state == "done" and Job.objects.get().priority == 3


def test_a_call_that_is_rolled_back_changes_nothing_and_a_cancel_frees_the_key(clock):
    first = edit(1)
    with transaction.atomic():
        edit(2), transaction.set_rollback(True)
    assert fresh(first).payload == {"version": 1} and first.cancel() and edit(3).created


def test_the_three_kinds_of_key_do_not_meet():
    kinds = {"dedupe_key": "k"}, {"coalesce_key": "k"}, {"debounce_key": "k", "delay": 1}
    assert all(reindex.using(**each).enqueue(1).created for each in kinds)


@pytest.mark.parametrize("limit", [None, BOOK])
def test_a_child_with_its_parents_key_is_refused(limit):
    @job(name="again", limit=limit)
    def again(ctx, version):
        ctx.call("child", again.using(debounce_key="k", delay=0).prepare(version + 1))

    sent = ran(again.using(debounce_key="k", delay=0).enqueue(1))
    assert sent.state == "dead" and "its debounce key" in sent.error_message


def test_a_grandchild_with_that_key_in_another_line_is_a_deadlock(clock):
    @job(name="between")
    def between(ctx):
        ctx.call("child", again.using(debounce_key="k", delay=0).prepare(2))

    @job(name="again", limit=BOOK)
    def again(ctx, version):
        if version == 1:
            ctx.call("child", between.prepare())

    again.using(debounce_key="k", delay=0).enqueue(1), between.prepare()
    drain(), clock.advance(60), drain()
    assert "under its debounce key" in Job.objects.get(reason="deadlocked").error_message


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"debounce_key": "k"}, "needs a delay"),
        ({"max_delay": 5, "delay": 1}, "needs a debounce_key"),
        ({"debounce_key": "k", "delay": 30, "max_delay": 5}, "at least the delay, 30 s"),
        ({"debounce_key": "k", "delay": 1, "dedupe_key": "k"}, "not both"),
        ({"debounce_key": "k", "delay": 1, "coalesce_key": "k"}, "not both"),
        ({"debounce_key": "k", "delay": 1, "replace": True}, "dedupe_key"),
        ({"debounce_key": "", "delay": 1}, "1 to 1,000 characters"),
        ({"fair_key": ""}, "1 to 1,000 characters"),
        ({"fair_key": 1.5}, "a string"),
    ],
)
def test_wrong_options_are_refused_before_any_sql(options, why):
    with queries() as sent, pytest.raises(InvalidOption, match=why):
        reindex.using(**options).enqueue(1)
    assert not sent


@pytest.mark.parametrize("options", [{"debounce_key": "k", "delay": 1}, {"fair_key": "k"}])
def test_an_item_of_a_bulk_job_is_refused(options):
    with pytest.raises(InvalidOption, match="an item has no"):
        bulk_job(lambda items: None).using(**options).enqueue(1)


@pytest.mark.only("postgresql", "sqlite")
def test_a_further_call_takes_no_more_statements_than_a_repeated_key():
    keyed = reindex.using(dedupe_key="k", delay=30).enqueue
    edit(1), keyed(1)
    assert statements(lambda: edit(2)) <= statements(lambda: keyed(2))


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.django_db(transaction=True)
def test_a_job_does_not_start_while_a_call_is_uncommitted(clock):
    edit(1), clock.advance(1000)
    with uncommitted(lambda: edit(2)):
        assert Worker([reindex]).run_once() == 0
    drain()
    assert versions == [2]


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.django_db(transaction=True)
def test_callers_that_queue_for_an_overdue_job_let_it_go(clock, monkeypatch):
    first, _ = edit(1), clock.advance(1000)
    asked, lock_available = [], db.lock_available

    def noting(rows):
        list(found := lock_available(rows)), asked.append(1)
        return found.filter(pk__in=[each.pk for each in found])

    with uncommitted(lambda: edit(2)):
        monkeypatch.setattr(db, "lock_available", noting)
        third = in_thread(lambda: edit(3))
        until(lambda: asked)
    assert third.result(30).created and fresh(first).payload == {"version": 2}


@pytest.mark.only("postgresql")
@pytest.mark.django_db(transaction=True)
def test_a_call_without_delay_that_waits_for_another_is_the_last_to_run(clock):
    edit(1)
    with uncommitted(lambda: edit(2)):
        third = in_thread(lambda: reindex.using(debounce_key="doc", delay=0).enqueue(3))
        until(lambda: db.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
    third.result(30), drain(), clock.advance(31), drain()
    assert versions == [3]


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("in_transaction", [False, True])
def test_eight_callers_on_one_key_lose_no_last_call(running, in_transaction):
    at_work, overlaps = [], []

    @job(name="slow")
    def slow(ctx, caller, n):
        overlaps.extend(at_work), at_work.append(n), ctx.signal.wait(0.005), at_work.clear()
        versions.append((caller, n))

    call = slow.using(debounce_key="doc", delay=0.01, max_delay=0.03).enqueue
    once = transaction.atomic(call) if in_transaction else call
    running(Worker([slow])).start()
    callers = [in_thread(lambda c=c: [once(c, n) for n in range(25)]) for c in range(8)]
    for each in callers:
        each.result(60)
    until(lambda: not Job.objects.exclude(state="done").exists())
    assert versions[-1][1] == 24 and not overlaps
    for caller in range(8):
        assert (own := [n for who, n in versions if who == caller]) == sorted(set(own))
