from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from django.utils import timezone

from django_zmsched import GiveUp, InvalidOption, batch, job
from django_zmsched.declare.results import PENDING
from django_zmsched.models import Batch, InboxItem, Job
from django_zmsched.store import batches, pruning, replicas
from django_zmsched.store.jobs import claims
from django_zmsched.store.workflows import children
from django_zmsched.testing import drain, enqueued
from tests.support import attempts
from tests.support.rows import refusing
from tests.support.threads import in_thread, uncommitted


@job
def member(fails=False):
    if fails:
        raise GiveUp


@job
def report(ctx, word):
    return word, [each.state for each in ctx.batch.jobs]


def start(jobs, **using):
    callback = report.using(**using)
    return batch(jobs, then=callback.prepare("then"), on_failure=callback.prepare("on_failure"))


def reports():
    return [each.result for each in enqueued(report)]


def test_then_is_called_when_the_last_member_is_done(db, clock):
    started = start(member.using(delay=delay).prepare() for delay in (0, 60))
    drain()
    assert (started.total, reports()) == (2, [])
    clock.advance(60), drain(), drain()
    assert reports() == [["then", ["done", "done"]]]


def test_an_empty_batch_calls_back(db):
    start([]), drain()
    assert reports() == [["then", []]]


@pytest.mark.parametrize("fate", ["dead", "cancelled", "expired"])
def test_any_other_end_calls_on_failure_and_a_replay_does_not_call_again(db, clock, fate):
    odd = member.using(expires=1 if fate == "expired" else None).prepare(fails=True)
    second = start([member.prepare(), odd]).jobs[1]
    if fate == "cancelled":
        second.cancel()
    clock.advance(1), drain()
    second.replay(), drain()
    assert reports() == [["on_failure", ["done", "dead" if fate == "dead" else "cancelled"]]]


def test_a_batch_joins_the_callers_transaction(db):
    with transaction.atomic():
        start([member.prepare()])
        transaction.set_rollback(True)
    assert not Job.objects.exists() and not Batch.objects.exists()


def test_a_job_whose_key_exists_is_a_member_too(db, clock):
    member.using(dedupe_key="k", delay=3600).enqueue()
    assert start([member.using(dedupe_key="k").prepare(), member.prepare()]).total == 2
    assert drain() == 1 and not reports()
    clock.advance(3600), drain()
    assert reports() == [["then", ["done", "done"]]]


def test_a_callback_takes_no_key():
    with pytest.raises(InvalidOption, match="then must be a job without a key"):
        start([], dedupe_key="k")


def test_a_crash_delays_the_callback_and_does_not_double_it(db):
    start([member.prepare()])
    claims.claim("dead", "default", [member.name], 1)
    assert children.deliver(now := timezone.now()) + batches.follow_notices(now) == 0
    replicas.reap(), drain()
    assert reports() == [["then", ["done"]]]


def test_a_batch_waits_for_one_member_at_a_time_and_leaves_nothing_in_the_inbox(db, clock):
    start([member.using(delay=60 * (n + 1)).prepare() for n in range(3)])
    for _ in range(3):
        assert not reports() and Job.objects.exclude(awaited_at=None).get() == Job.objects.latest(
            "id"
        )
        assert InboxItem.objects.get().state == "awaited"
        clock.advance(60), drain()
    assert reports() == [["then", ["done"] * 3]] and not InboxItem.objects.exists()


def test_a_batch_never_writes_to_the_row_of_a_running_member(db):
    """Under REPEATABLE READ, that member's marker would fail."""
    start([member.prepare()] * 3)
    awaited = Job.objects.exclude(awaited_at=None).get()
    taken = {each.id: each for each in claims.claim("r", "default", [member.name], 3)}
    for id in [str(awaited.id), *taken.keys() - {str(awaited.id)}]:
        assert Batch.objects.get().state == "open"
        attempts.store(attempts.done(taken[id], member))
        children.deliver(now := timezone.now()), batches.follow_notices(now)
        assert not Job.objects.exclude(awaited_at=None).exists()
    assert Batch.objects.get().state == "done"


def test_a_batch_waits_for_a_pending_member_and_not_for_a_running_one(db):
    start([member.prepare()] * 3 + [member.using(priority=1).prepare()])
    first, *_ = claims.claim("r", "default", [member.name], 3)
    assert Job.objects.exclude(awaited_at=None).get().state == "running"
    attempts.store(attempts.done(first, member))
    children.deliver(now := timezone.now()), batches.follow_notices(now)
    assert Job.objects.exclude(awaited_at=None).get().state == "pending"


@pytest.mark.parametrize("lost", ["its link", "its notice", "its member"])
def test_a_batch_that_waits_for_nothing_is_found(db, clock, lost):
    """Release 1.1 makes no link, and drops a batch's notice."""
    started = start([member.using(delay=60).prepare()] * 2)
    awaited = Job.objects.exclude(awaited_at=None)
    if lost == "its link":
        InboxItem.objects.all().delete(), awaited.update(awaited_at=None)
    elif lost == "its notice":
        awaited.get().cancel(), children.deliver(clock.now())
        InboxItem.objects.update(notice_at=None)
    else:
        awaited.delete()
    drain(), started.refresh_from_db()
    assert started.state == "open"
    clock.advance(60), drain(), started.refresh_from_db()
    assert started.state == ("failed" if lost == "its notice" else "done")


def test_members_are_kept_until_the_callback_has_ended(db, clock):
    start(
        [member.prepare(), member.using(delay=timedelta(days=10)).prepare()],
        delay=timedelta(days=10),
    )
    for _ in range(2):
        drain(), clock.advance(timedelta(days=10)), list(pruning.prune())
    drain()
    assert reports() == [["then", ["done", "done"]]]
    clock.advance(timedelta(days=8)), list(pruning.prune())
    assert not Job.objects.exists() and not Batch.objects.exists()


def test_replicas_that_see_the_end_at_once_call_back_once(transactional_db):
    ids = [start([]).id for _ in range(20)]
    closers = [in_thread(lambda: sum(map(batches._follow, ids))) for _ in range(4)]
    assert sum(each.result(60) for each in closers) == 20 == len(enqueued(report))


class NewerZone(ZoneInfo):
    """As in a web process whose zone data is newer than the worker's."""

    key = "America/Newer"


def test_a_callback_keeps_its_options_and_metadata_that_this_process_cannot_read(db, clock):
    asked = {"at": datetime(2026, 1, 1, tzinfo=NewerZone("UTC"))}
    using = {"metadata": asked, "queue": "q", "priority": 3, "delay": 5, "correlation_id": "c"}
    start([], **using, attempts=2), drain()
    callback, plain = Job.objects.get(), report.using(**using, attempts=2).enqueue("then")
    for field in ("metadata_json", "queue", "priority", "due_at", "correlation_id"):
        assert getattr(callback, field) == getattr(plain, field)
    assert '"attempts":2' in callback.options_json


def test_a_damaged_callback_fails_its_batch_and_stops_nothing_else(db, caplog):
    damaged, sound = start([]), start([])
    Batch.objects.filter(pk=damaged.pk).update(then_json="{}")
    assert drain() == 1
    assert dict(Batch.objects.values_list("pk", "state")) == {
        damaged.pk: "failed",
        sound.pk: "done",
    }
    assert f"Batch {damaged.pk} has failed: its callback cannot be read" in caplog.text


def test_a_dead_callback_keeps_its_members_for_a_replay(db, clock):
    started = batch([member.prepare()] * 2, then=member.prepare(fails=True))
    drain()
    clock.advance(timedelta(days=89)), list(pruning.prune())
    assert started.jobs.count() == 2
    clock.advance(timedelta(days=1)), list(pruning.prune()), list(pruning.prune())
    assert not Job.objects.exists() and not Batch.objects.exists()


def test_a_member_that_refuses_the_link_does_not_fail_its_batch(transactional_db, clock):
    started = start([member.using(delay=60).prepare()] * 2)
    Job.objects.exclude(awaited_at=None).get().cancel()
    with refusing("NEW.awaited_at IS NOT NULL"):
        drain(), started.refresh_from_db()
    assert started.state == "open"
    clock.advance(60), drain()
    assert [word for word, _ in reports()] == ["on_failure"]


def test_batches_that_wait_for_a_result_hold_up_no_older_one(db):
    oldest = start([])
    for _ in range(batches._CLOSED_AT_A_TIME):
        start([member.prepare()])
    now = timezone.now()
    Job.objects.update(state="done", finished_at=now)
    children.deliver(now), Job.objects.update(result_json=PENDING, awaited_at=now)
    assert batches.follow_notices(now) == 1
    assert Batch.objects.get(state="done") == oldest


@pytest.mark.parametrize("members", [0, 1])
def test_a_batch_that_began_while_the_clock_was_ahead_closes(db, clock, members):
    start([member.prepare()] * members)
    ahead = clock.now() + timedelta(days=1)
    Job.objects.exclude(awaited_at=None).update(awaited_at=ahead)
    InboxItem.objects.exclude(notice_at=None).update(notice_at=ahead)
    drain(), drain()
    assert reports() == [["then", ["done"] * members]]


@pytest.mark.only("postgresql")  # The others lock a key's holder.
def test_an_uncommitted_batch_does_not_hold_up_a_member_that_it_found(transactional_db):
    keyed = member.using(dedupe_key="k")
    keyed.enqueue()
    with uncommitted(lambda: start([keyed.prepare()])):
        assert drain() == 1
    drain()
    assert reports() == [["then", ["done"]]]
