"""A result is what the handler returned, or reading it raises."""

import threading
from dataclasses import dataclass

import pytest
from django.db import transaction

from django_zmsched import Failed, InvalidPayload, Worker, batch, job
from django_zmsched.declare.results import PENDING
from django_zmsched.models import Job, Replica
from django_zmsched.reports import timeline
from django_zmsched.reports.replicas import Cluster
from django_zmsched.store import batches
from django_zmsched.store.jobs import results
from django_zmsched.store.workflows import children
from django_zmsched.testing import drain, enqueued
from tests.support.waiting import until


@dataclass
class Receipt:
    seats: set[int]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(dict[int, str], {7: "declined"}), (set[int], {1, 2}), (Receipt, Receipt({4}))],
    ids=["dict", "set", "dataclass"],
)
class TestAResultThatJsonCannotHold:
    def test_comes_back_by_its_annotation(self, start, annotation, value):
        def handler():
            return value

        handler.__annotations__["return"] = annotation
        child, seen = job(name="child")(handler), []
        start(lambda ctx: seen.extend([ctx.call("c", child.prepare())]))
        assert seen == [value] == [enqueued(child)[0].result]

    def test_is_never_none(self, start, annotation, value):
        child = job(name="child")(lambda: value)
        sent = start(lambda ctx: ctx.call("c", child.prepare()))
        [done] = enqueued(child)
        assert (done.state, sent.reason, sent.error_type) == ("done", "gave-up", "Failed")
        assert "InvalidPayload: the result could not be stored" in sent.error_message
        assert "It has no result" in timeline.explain(done, Cluster.read())
        with pytest.raises(InvalidPayload, match="could not be stored: the result"):
            _ = done.result


def test_a_gather_lists_a_missing_result_as_a_failure(start):
    child = job(name="child", atomic=True)(lambda fits: fits or object())

    def flow(ctx):
        found = ctx.gather("all", map(child.prepare, [True, False]), return_exceptions=True)
        return [found[0], isinstance(found[1], Failed) and found[1].job.state]

    assert start(flow).result == [True, "done"]


def mark(ctx):
    with transaction.atomic():
        ctx.mark_done()


def test_nobody_reads_a_result_before_a_marked_handler_has_returned(running):
    go = threading.Event()

    @job(name="marks")
    def marks(ctx):
        mark(ctx), go.wait(60)
        return 100

    summary = job(name="summary")(lambda ctx: [each.result for each in ctx.batch.jobs])
    parent = job(name="parent")(lambda ctx: ctx.call("c", marks.prepare()))
    started = batch([marks.prepare() for _ in range(3)], then=summary.prepare())
    waiting = parent.enqueue()
    running(Worker([marks, summary, parent], concurrency=5)).start()
    until(lambda: Job.objects.filter(name="marks", state="done").count() == 4)
    [member, *_] = started.jobs
    with pytest.raises(TimeoutError, match="still running"):
        member.wait(0)
    with pytest.raises(InvalidPayload, match="yet to return"):
        _ = member.result
    far = member.finished_at.replace(year=2100)
    assert not (children.deliver(far) or batches.follow_notices(far))
    go.set()
    assert member.wait(30).result == waiting.wait(30).result == 100
    assert until(lambda: enqueued(summary))[0].wait(30).result == [100] * 3


@pytest.mark.parametrize("then", ["returns nothing", "raises"])
def test_what_follows_the_marker_decides_the_result(start, then):
    sent = start(lambda ctx: mark(ctx) or (None if then != "raises" else 1 / 0))
    if then == "raises":
        with pytest.raises(InvalidPayload, match="raised ZeroDivisionError after mark_done"):
            sent.wait(0).result  # noqa: B018
    else:
        assert sent.wait(0).result is None


def test_a_handler_that_is_annotated_to_return_none_has_that_result_at_its_marker(start):
    def handler(ctx) -> None:
        mark(ctx), 1 / 0

    assert start(handler).result is None


@pytest.mark.parametrize("lost_by", ["a dead replica", "a failover"])
def test_a_result_that_will_never_come_is_given_up(db, clock, after, lost_by):
    child = job(name="child")(lambda: 1)
    parent = job(name="parent")(lambda ctx: ctx.call("c", child.using(delay=900).prepare()))
    sent = after(parent.enqueue())
    now, marked = clock.now(), Job.objects.filter(name="child")
    marked.update(state="done", finished_at=now, result_json=PENDING, replica="r")
    if lost_by == "a failover":
        Replica.objects.create(name="r", started_at=now, beat_at=now, expires_at=now)
        assert not results.give_up_pending(now, "other", set)
        assert not results.give_up_pending(now, "r", lambda: {(str(marked.get().id), 0, 0)})
        assert results.give_up_pending(now, "r", set)
    drain()
    assert "ended after mark_done()" in sent._reload().error_message
    with pytest.raises(InvalidPayload, match="ended after mark_done"):
        marked.get().wait(0).result  # noqa: B018
