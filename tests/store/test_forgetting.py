"""A failover to a standby that lags: the database forgets its last commits, and replicas do not.

A savepoint stands in for the standby. `tests/system/test_failover.py` has real servers.
"""

from contextlib import contextmanager

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_zmsched import job
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution.context import abort
from django_zmsched.execution.jobs import JobExecution
from django_zmsched.models import Job, Replica, Run
from django_zmsched.store import db as store
from django_zmsched.store import replicas
from django_zmsched.store.jobs import claims, messages, results
from django_zmsched.store.schedules import runs
from django_zmsched.testing import drain
from tests.app.models import Effect
from tests.app.tasks import note, record
from tests.support import attempts, scenes
from tests.support.scenes import fresh

pytestmark = pytest.mark.django_db


@contextmanager
def forgotten():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def claim(name="record", replica="one", **options):
    [taken] = claims.claim(replica, "default", [name], 1, **options)
    return taken


def finish(execution):
    attempts.store(attempts.conclude(execution))


@pytest.mark.parametrize("second_holder", ["one", "another"])
def test_a_token_that_is_given_out_again_makes_another_claim(second_holder):
    sent = record.enqueue("a")
    with forgotten():
        old = claim()
    new = claim(replica=second_holder)

    assert old.token == new.token
    assert claims.revoked([old.key, new.key]) == {old.key: "lease-lost"}
    assert not results.mark_done(attempts.done(old, record), 60) and not claims.record_start(old)
    assert not attempts.store(
        attempts.done(old, record)
    ).locked and not claims.record_running_alone(old)
    claims.change({old.key}, lambda job, now: pytest.fail("it matched"))
    assert fresh(sent).state == "running"
    assert results.mark_done(attempts.done(new, record), 60)


def test_a_success_whose_row_was_locked_only_for_the_engine_is_tried_again(monkeypatch):
    sent, done = record.enqueue("a"), attempts.done(claim(), record)
    with monkeypatch.context() as patch:
        patch.setattr(results, "complete", list)
        assert attempts.store(done).locked == {done.claim.key} and fresh(sent).state == "running"
    assert not attempts.store(done).locked and fresh(sent).state == "done"


def test_a_marker_matches_a_finished_job_only_for_the_run_that_knows_it_is_its_own():
    record.enqueue("a")
    success = attempts.done(claim(), record)
    assert [results.mark_done(success, 60), results.mark_done(success, 60)] == [True, False]
    assert results.mark_done(success, 60, again=True) and Job.objects.get().attempts == 1


def test_a_job_whose_marker_is_forgotten_runs_again_and_is_not_called_done():
    @job(name="pay")
    def pay(ctx):
        with transaction.atomic():
            note("paid")
            ctx.mark_done()
        return "receipt"

    sent = pay.enqueue()
    execution = JobExecution(claim("pay"), spec_of(pay), 60, print)
    with forgotten():
        attempts.call(execution)
        execution.committed = True
    finish(execution)

    assert (fresh(sent).state, sent.attempts, Effect.objects.count()) == ("pending", 0, 0)
    assert (drain(), fresh(sent).result, Effect.objects.count()) == (1, "receipt", 1)


def test_a_cancel_that_is_forgotten_spends_no_attempt():
    sent = record.using(attempts=1).enqueue("a")
    execution = JobExecution(taken := claim(), spec_of(record), 60, print)
    with forgotten():
        sent.cancel()
        abort(execution.signal, claims.revoked([taken.key])[taken.key])
    attempts.call(execution), finish(execution)
    assert (execution.signal.reason, fresh(sent).state, sent.attempts) == (
        "cancelled",
        "pending",
        0,
    )


def test_a_result_that_is_forgotten_leaves_a_stray_that_is_returned():
    sent = record.enqueue("a")
    taken = claim()
    with forgotten():
        results.complete([attempts.done(taken, record)])
    assert (claims.return_strays("one", known=[]), fresh(sent).state) == (1, "pending")


def test_a_message_that_is_picked_up_on_both_sides_of_a_failover_has_one_effect():
    record.enqueue("a")
    relayed = claim(to_run=False)
    with forgotten():
        old = messages.pick_up(relayed.id, relayed.token, "celery", ["record"])
    new = messages.pick_up(relayed.id, relayed.token, "celery", ["record"])
    assert [results.mark_done(attempts.done(each, record), 60) for each in (old, new)] == [
        False,
        True,
    ]


def test_a_run_whose_firing_is_forgotten_cannot_pass_its_fence():
    with forgotten():
        old = scenes.held_lease()
    new = scenes.held_lease()
    assert [runs.fence(each.id, 60) for each in (old, new)] == [False, True]


def test_an_atomic_run_whose_commit_is_forgotten_is_recorded_as_lost():
    kept, lost = scenes.held_lease("kept"), scenes.held_lease("lost")
    runs.fence(kept.id, 60, done=True)
    with forgotten():
        runs.fence(lost.id, 60, done=True)
    for run in (kept, lost):
        runs.report(run.id, "done", "", store.now(), atomic=True)
    assert dict(Run.objects.values_list("name", "outcome")) == {"kept": "done", "lost": "lost"}


def test_a_replica_whose_id_was_given_to_another_gets_a_new_one():
    ours = Replica(name="ours")
    with forgotten():
        replicas.beat(ours, 60, declare=True)
    Replica.objects.filter(pk=scenes.replica("theirs").pk).update(id=ours.pk)
    replicas.beat(ours, 60, declare=False)
    assert {each.name for each in Replica.objects.all()} == {"ours", "theirs"}


def test_a_declaration_that_is_forgotten_is_written_again(clock):
    ours = Replica(name="ours", serves={"schedules": {}})
    replicas.beat(ours, 60, declare=True)
    with forgotten():
        clock.advance(1)
        ours.serves = {"schedules": {}, "jobs": ["record"]}
        replicas.beat(ours, 60, declare=True)
    replicas.beat(ours, 60, declare=False)
    assert Replica.objects.get().serves == ours.serves


@pytest.mark.only("postgresql")
def test_drain_sends_the_statements_that_a_replica_sends_and_changes_no_setting():
    record.enqueue("a")
    with CaptureQueriesContext(connection) as captured:
        drain()
    sent = " ".join(each["sql"] for each in captured)
    assert "WITH claimed AS" in sent and "WITH done AS" in sent and "SET LOCAL" not in sent
