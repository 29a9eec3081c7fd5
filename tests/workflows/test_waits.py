"""Sleeps, events and children."""

from datetime import timedelta

import pytest
from django.db import transaction
from django.db.models import Q

from django_zmsched import Failed, InvalidOption, InvalidPayload, Limit, batch, job
from django_zmsched.contrib.correlation import correlate
from django_zmsched.models import Job
from django_zmsched.store import pruning
from django_zmsched.store.jobs import gauges, operations
from django_zmsched.store.workflows import children, inbox
from django_zmsched.testing import drain, enqueued
from testproject.marketplace.models import Contract, Offer
from testproject.marketplace.tasks import renew
from tests.app.tasks import record

DAY = 86400
broken = set()


@job(name="double", attempts=1)
def double(n):
    if n in broken:
        raise ValueError(f"not {n}")
    return 2 * n


@pytest.fixture(autouse=True)
def _mend():
    broken.clear()


def answer_or_lapse(ctx):
    try:
        first = ctx.receive("answer", timeout=60)
    except TimeoutError:
        first = "lapsed"
    ctx.sleep("pause", 5)
    return [first, ctx.receive("answer")]


@pytest.mark.parametrize(("answers", "result"), [(True, "renewed"), (False, "lapsed")])
def test_a_renewal_of_fourteen_months(db, clock, after, answers, result):
    contract = Contract.objects.create(seller="acme", renews_at=clock.now() + timedelta(455))
    sent = renew.using(dedupe_key="renewal:1").enqueue(contract.pk)
    assert after(sent).next_attempt_at == clock.now() + timedelta(425)
    assert after(sent, 425 * DAY).state == "pending" and gauges.read().oldest_due_seconds == 0
    if answers:
        assert renew.send("renewal:1", "answer", {"card": "c_1"})
    assert after(sent, 14 * DAY * (not answers)).result == result and Offer.objects.count() == 1
    assert not renew.send("renewal:1", "answer") and not renew.send("unknown", "answer")


def test_events_wait_and_come_once_in_order(db, clock, after):
    task = job(name="loop")(lambda ctx: [ctx.receive("n") for _ in range(100)])
    sent = task.enqueue()
    for n in range(100):
        for _ in range(2):
            assert sent.send(" n ", n, dedupe_key=str(n))
        if n % 30 == 29:
            after(sent), sent.send("n", "again", dedupe_key="0"), sent.send("other")
    assert after(sent).result == list(range(100))


def test_a_timeout_is_a_checkpoint_and_a_late_event_is_kept(start, after):
    sent = start(answer_or_lapse)
    with transaction.atomic():
        sent.send("answer", "rolled back"), transaction.set_rollback(True)
    after(sent, 60).send("answer", "late")
    assert drain() == 0 and after(sent, 5).result == ["lapsed", "late"]


def test_an_event_does_not_bring_a_date_or_a_retry_forward(start, clock):
    sent = start(lambda ctx: [ctx.receive("a"), 1 / 0], backoff=lambda attempt: 60)
    sent.send("a"), drain(), sent.send("a")
    assert drain() == 0 and sent._reload().attempts == 1


def test_a_bad_event_or_one_too_many_is_refused(start, monkeypatch):
    sent = start(lambda ctx: ctx.sleep("pause", 5))
    monkeypatch.setattr(inbox, "MOST_EVENTS", 1)
    assert sent.send("a", dedupe_key="1") and sent.send("a", dedupe_key="1")
    for arguments, error in (
        (["a"], InvalidOption),
        ([""], InvalidOption),
        (["a", {1}], InvalidPayload),
    ):
        with pytest.raises(error):
            sent.send(*arguments)


def test_a_move_sets_the_end_of_a_wait_and_run_now_ends_only_a_sleep(start, after, clock):
    sent = start(answer_or_lapse)
    assert sent.task.move("k", due_at=clock.now() + timedelta(30))
    assert not operations.hurry(Q()) and after(sent, 29 * DAY).steps[0].finished_at is None
    sent.send("answer", 1), sent.send("answer", 2)
    assert drain() == 1 and sent.task.move("k", due_at=clock.now() + timedelta(30))
    assert after(sent, 10).state == "pending"
    assert operations.hurry(Q()) and after(sent).result == [1, 2]


def test_a_move_does_not_delay_an_event_or_invent_a_timeout(start, after, clock):
    sent = start(lambda ctx: ctx.receive("a"))
    sent.task.move("k", due_at=clock.now())
    assert after(sent, DAY).state == "pending" and sent.send("a", 1)
    sent.task.move("k", due_at=clock.now() + timedelta(30))
    assert after(sent).result == 1


def test_a_job_that_has_begun_does_not_expire(db, clock, after):
    task = job(name="flow")(lambda ctx: ctx.sleep("pause", DAY))
    sent = task.using(dedupe_key="k", expires=clock.now() + timedelta(hours=1)).enqueue()
    assert drain() == 1 and task.move("k", due_at=clock.now() + timedelta(2))
    assert after(sent, 3 * DAY).state == "done"


def test_children_run_once_outlive_their_retention_and_share_the_correlation_id(start, after):
    def flow(ctx):
        results = ctx.gather("all", (double.prepare(n) for n in range(5))), ctx.gather("none", [])
        ctx.sleep("pause", 425 * DAY)
        return [*results, ctx.call("one", double.prepare(9))]

    with correlate("r-1"):
        sent = start(flow)
    after(sent, 400 * DAY), sum(pruning.prune())
    assert len(enqueued(double)) == 5 and after(sent, 25 * DAY).result == [[0, 2, 4, 6, 8], [], 18]
    assert [each.correlation_id for each in enqueued(double)] == ["r-1"] * 6
    assert [each.result for each in sent.steps] == [[0, 2, 4, 6, 8], [], None, 18]
    after(sent, 8 * DAY), sum(pruning.prune())
    assert enqueued(double) == []


def test_a_failure_comes_when_all_have_finished_and_stays_what_it_was(start, after):
    seen = []

    def flow(ctx):
        jobs = [double.using(delay=5 * (n == 0)).prepare(n) for n in range(3)]
        try:
            ctx.gather("raises", jobs)
        except Failed as failed:
            seen.append((failed.job.payload, failed.error_type, failed.error_message))
        listed = ctx.gather("returns", jobs[1:], return_exceptions=True)
        ctx.sleep("pause", 5)
        return [each.error_message for each in listed]

    broken.update([1, 2])
    sent = start(flow)
    assert not seen and after(sent, 5)
    broken.clear(), operations.replay(Q())
    assert after(sent, 5).result == ["not 1", "not 2"]
    assert seen == [({"n": 1}, "ValueError", "not 1")] * 3


@pytest.mark.parametrize("child_first", [False, True])
def test_a_replay_runs_the_child_that_ended_its_parent_again(start, after, child_first):
    middle = job(name="middle")(lambda ctx: ctx.gather("all", map(double.prepare, [1, 2])))
    broken.add(2)
    sent = start(lambda ctx: ctx.call("middle", middle.prepare()))
    assert (sent.reason, sent.attempts) == ("gave-up", 1)
    broken.clear()
    if child_first:
        assert enqueued(double)[1].replay()
    assert sent.replay() != child_first
    assert after(sent).result == [2, 4] and len(enqueued(double)) == 2


def test_a_cancel_takes_owned_children_and_theirs_and_a_revival_brings_them_back(start, after):
    shared = double.using(dedupe_key="shared", delay=60)
    middle = job(name="middle")(lambda ctx: ctx.call("c", double.using(delay=60).prepare(1)))
    theirs = shared.enqueue(5)
    sent = start(lambda ctx: ctx.gather("all", [middle.prepare(), shared.prepare(0)]))
    assert sent.cancel() and list(Job.objects.exclude(state="cancelled")) == [theirs]
    drain(), sent.task.using(dedupe_key="k", replace=True).enqueue()
    assert after(sent, 60).result == [2, 10]


def test_a_child_under_a_key_may_be_done_shared_or_cancelled(start, after):
    done, later = double.using(dedupe_key="done"), double.using(dedupe_key="later", delay=60)
    done.enqueue(1), drain()

    def flow(ctx):
        jobs = [done.prepare(0), later.prepare(2), later.prepare(2)]
        return [getattr(r, "error_type", r) for r in ctx.gather("g", jobs, return_exceptions=True)]

    first = start(flow)
    second = first.task.enqueue()
    drain(), double.cancel("later")
    assert after(first).result == after(second).result == [2, "cancelled", "cancelled"]


def test_a_child_that_marks_itself_done_gives_its_result(start):
    @job(name="marks")
    def marks(ctx):
        with transaction.atomic():
            ctx.mark_done()
        children.deliver(ctx.enqueued_at)  # Housekeeping, before the handler has returned.
        return "result"

    assert start(lambda ctx: ctx.call("c", marks.prepare())).result == "result"


def test_waiting_frees_a_limit_but_keeps_the_order(db, clock, after):
    one, ordered = Limit("one", running=1), Limit("ordered", ordered=True)
    child = job(name="child", limit=one)(lambda: 1)
    parent = job(name="parent", limit=one)(lambda ctx: ctx.call("c", child.prepare()))
    assert after(parent.enqueue()).result == 1
    queued = job(name="queued", limit=ordered)(lambda ctx, seconds: ctx.sleep("pause", seconds))
    _, second = queued.enqueue(60), queued.enqueue(0)
    assert after(second).state == "pending" and after(second, 60).state == "done"
    stuck = job(name="behind", limit=ordered)(lambda ctx: ctx.call("c", queued.prepare(0)))
    assert "keep a child behind its parent" in after(stuck.enqueue()).error


def test_a_child_that_could_never_end_or_is_one_too_many_is_refused(db, after, monkeypatch):
    itself = job(name="itself")(lambda ctx: ctx.call("c", keyed.prepare()))
    keyed = itself.using(dedupe_key="k")
    assert "has this job's own key" in after(keyed.enqueue()).error
    monkeypatch.setattr(children, "MOST", 2)
    many = job(name="many")(lambda ctx: ctx.gather("g", map(double.prepare, iter(int, 1))))
    assert "at most 2 children" in after(many.enqueue()).error and not enqueued(double)


def test_a_batch_waits_for_a_member_that_sleeps(db, clock, after):
    sleeper = job(name="sleeper")(lambda ctx: ctx.sleep("pause", 60))
    batch([sleeper.prepare()], then=record.prepare("all"))
    assert drain() == 1 and clock.advance(60) is None and drain() == 2
