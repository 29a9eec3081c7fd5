"""Rejecting, revoking, replacing and waiting, where the order of events matters."""

from types import SimpleNamespace

import pytest
from celery import chord, exceptions, group, signals
from django.core.management import call_command
from django.db import transaction
from django.db.transaction import TransactionManagementError
from django.test import TestCase

from django_zmsched import current_context, enqueue
from django_zmsched.contrib.celery import revoking, run_states, waiting
from django_zmsched.execution.context import abort
from django_zmsched.models import Job
from django_zmsched.testing import drain

pytestmark = pytest.mark.django_db


@pytest.fixture
def total(task):
    return task(name="total")(lambda numbers: sum(numbers))


def test_reject_is_a_failure_that_errbacks_and_receivers_hear_of(task, hear):
    seen = []

    @task()
    def refuses():
        raise exceptions.Reject("no", requeue=False)

    errback = task(name="errback")(lambda request, exc, traceback: seen.append(exc))
    hear(signals.task_failure, lambda exception, **said: seen.append(exception))
    result = refuses.apply_async(link_error=errback.s())
    assert drain() == 1 and Job.objects.get().state == "dead"
    assert [type(each) for each in (*seen, result.result)] == [exceptions.Reject] * 3


def test_a_requeued_task_is_redelivered_and_a_retry_is_not(task, clock):
    seen = []

    @task(bind=True, acks_late=True)
    def shy(self):
        seen.append((self.request.retries, self.request.delivery_info["redelivered"]))
        if len(seen) == 1:
            raise self.retry(countdown=0)
        if len(seen) == 2:
            raise exceptions.Reject(requeue=True)

    shy.delay(), drain(), clock.advance(1), drain()
    assert seen == [(0, False), (1, False), (1, True)]


@pytest.mark.parametrize(
    "action", [["run"], ["move", "--due-at=2020-01-01T00:00Z"]], ids=lambda a: a[0]
)
def test_a_first_run_is_not_redelivered_whatever_was_done_to_its_job(task, action):
    looks = task(bind=True)(lambda self: self.request.delivery_info["redelivered"])
    result = looks.apply_async(countdown=999)
    call_command("zmsched", *action, result.id)
    assert drain() == 1 and result.get(1) is False


def test_a_task_is_checked_for_a_revocation_unless_tasks_stream(monkeypatch):
    starts = [0, *(10 + n / 100 for n in range(50)), 10.7, 10.71]
    monkeypatch.setattr(revoking, "time", SimpleNamespace(monotonic=iter(starts).__next__))
    pace = revoking._Pace()
    checked = [pace.note_start() for _ in starts]
    assert all(checked[:30]) and not any(checked[33:-2]) and all(checked[-2:])


def test_a_replay_outdates_a_revocation(app, task, clock):
    runs = []

    @task(bind=True)
    def fails_at_first(self):
        runs.append(self.request.id)
        if len(runs) == 1:
            app.control.revoke(self.request.id)
            raise OSError

    result = fails_at_first.delay()
    drain(), clock.advance(1), Job.objects.get().replay(), drain()
    assert result.state == "SUCCESS"


def test_revoking_lets_a_run_finish(app, task):
    result = task(bind=True)(lambda self: app.control.revoke(self.request.id) or "whole").delay()
    drain()
    assert (result.get(1), Job.objects.get().state) == ("whole", "done")


def test_a_task_that_is_revoked_as_it_runs_is_not_retried(app, task):
    runs = []

    @task(bind=True)
    def flaky(self):
        runs.append(app.control.revoke(self.request.id))
        raise self.retry(countdown=0)

    result = flaky.delay()
    drain()
    assert (len(runs), result.state, Job.objects.get().state) == (1, "REVOKED", "cancelled")


def test_terminating_ends_the_chain(app, add, task):
    @task(bind=True)
    def doomed(self):
        app.control.revoke(self.request.id, terminate=True)
        abort(current_context().signal, "cancelled")  # As the next heartbeat would.
        return 1

    result = (doomed.s() | add.s(1)).delay()
    assert drain() == 1 and result.state == result.parent.state == "REVOKED"


@pytest.fixture
def late_leavers(monkeypatch):
    """Holds back what a replaced task writes as it ends, as if its successor were quicker."""
    held, leave = [], run_states.leave_as_it_is
    monkeypatch.setattr(run_states, "leave_as_it_is", lambda *args: held.append(args))
    return lambda: [leave(*args) for args in held]


@pytest.mark.parametrize("by", ["task", "group"])
def test_a_replaced_task_does_not_hide_its_successors_failure(add, task, late_leavers, by):
    successor = add.s(1, None) if by == "task" else group(add.s(1, None), add.s(1, 1))
    result = task(bind=True)(lambda self: self.replace(successor)).delay()
    drain(), late_leavers()
    assert result.state == "FAILURE" and "TypeError" in repr(result.result)


def test_a_task_that_is_replaced_twice_has_not_yet_succeeded(add, task, clock):
    second = task(name="second", bind=True)(
        lambda self: self.replace(add.s(1, 1).set(countdown=9) | add.s(1))
    )
    result = task(bind=True)(lambda self: self.replace(second.s())).delay()
    assert drain() == 2 and result.state == "PENDING"
    clock.advance(9), drain()
    assert result.get(1) == 3


def test_a_chord_waits_for_members_that_are_added(add, task, total, clock):
    @task(bind=True)
    def grows(self, depth):
        self.add_to_chord(grows.s(depth - 1) if depth else add.s(50, 50).set(countdown=9))
        return 1

    result = chord([grows.s(1), add.s(5, 5)], total.s()).delay()
    drain()
    assert result.state == "PENDING"
    clock.advance(9), drain()
    assert result.get(1) == 112


def test_a_chord_knows_its_members(add, task, total):
    parent = task(bind=True)(lambda self, numbers: self.request.parent_id)
    good = chord([add.s(1, 1), add.s(2, 2)], parent.s()).delay()
    bad = chord([add.s(1, 1), add.s(2, None)], total.s()).delay()
    drain()
    assert good.get(1) == good.parent.results[1].id
    assert bad.parent.results[1].id in str(bad.result)


def test_a_wait_that_could_never_end_raises(add):
    with transaction.atomic():
        for result in (add.delay(1, 1), (add.s(1, 1) | add.s(1)).delay()):
            with pytest.raises(TransactionManagementError, match="for ever"):
                result.get()
    assert drain() == 3 and result.get() == 3


def test_a_timeout_counts_the_time_of_the_queries(monkeypatch):
    reads = []
    slow = SimpleNamespace(monotonic=lambda: len(reads), sleep=lambda seconds: None)
    monkeypatch.setattr(waiting, "time", slow)
    with pytest.raises(exceptions.TimeoutError):
        waiting.wait(lambda id: reads.append(id) or {"status": "PENDING"}, "id", 3)
    assert len(reads) == 3


def test_a_parents_error_is_raised_even_if_the_task_has_ended_meanwhile():
    with pytest.raises(ZeroDivisionError):
        waiting.wait(lambda id: {"status": "FAILURE"}, "id", 3, on_interval=lambda: 1 / 0)


def test_the_end_of_a_job_without_a_message_reaches_a_configured_backend(app, add):
    app.conf.result_backend = "cache+memory://"
    job = enqueue("add", {"x": 1, "y": 1})
    with TestCase.captureOnCommitCallbacks(execute=True):
        job.cancel()
    assert app.AsyncResult(str(job.id)).state == "REVOKED"
