"""Random lives of one workflow, with each thing that a replica does as a move of its own."""

import pytest
from django.db import connection, transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_zmsched import Fixed, job
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution.jobs import JobExecution
from django_zmsched.models import Job
from django_zmsched.store import replicas
from django_zmsched.store.jobs import claims, promotion
from django_zmsched.store.workflows import children, inbox
from django_zmsched.testing import FakeClock, drain
from tests.app.models import Effect
from tests.app.tasks import note
from tests.support import attempts

ROUNDS = 3


@job(name="child", atomic=True)
def child(n):
    note(f"child {n}")
    return n


@job(name="flow", backoff=Fixed(0))
def flow(ctx):
    seen = []
    for n in range(ROUNDS):
        try:
            seen.append(ctx.receive("event", timeout=100 if n == 1 else None))
        except TimeoutError:
            seen.append(None)
        ctx.step("note", lambda n=n: note(f"step {n}", seen), atomic=True)
    assert ctx.gather("all", map(child.prepare, range(2))) == [0, 1]
    ctx.step("note", lambda: note("last", seen), atomic=True)
    return seen


def run(claim):
    execution = JobExecution(claim, spec_of({"flow": flow, "child": child}[claim.name]), 60, print)
    attempts.call(execution)
    return attempts.conclude(execution)


def claim():
    return claims.claim("replica", "default", ["flow", "child"], 10)


class Workflows(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.transaction, self.clock = transaction.atomic(), FakeClock()
        self.transaction.__enter__(), self.clock.__enter__()
        self.unstarted, self.unwritten, self.sent = [], [], 0

    @initialize()
    def enqueue(self):
        self.job = flow.using(dedupe_key="k").enqueue()
        self.let_the_standby_catch_up()

    def teardown(self):
        try:
            self.write_results(), self.crash()
            Job.objects.update(crashes=0)
            while self.sent < ROUNDS:
                self.send()
            drain()  # No time passes, so only a wake-up that was not lost can end it.
            received = [each for each in self.job._reload().result if each is not None]
            assert received == list(range(len(received)))
            assert len(self.each_effect_is_there_once()) == ROUNDS + 3
            assert Effect.objects.get(key="last").detail == str(self.job.result)
        finally:
            self.clock.__exit__()
            transaction.set_rollback(True)
            self.transaction.__exit__(None, None, None)

    @rule()
    def send(self):
        self.job.send("event", self.sent)
        self.sent += 1

    @rule()
    def claim(self):
        promotion.promote(self.clock.now())
        self.unstarted += claim()

    @precondition(lambda self: self.unstarted)
    @rule(which=st.integers(0, 5))
    def run_a_handler(self, which):
        self.unwritten.append(run(self.unstarted.pop(which % len(self.unstarted))))

    @rule()
    def write_results(self):
        batch, self.unwritten = self.unwritten, []
        attempts.store(*batch)

    @rule(task=st.sampled_from([children.deliver, inbox.wake]))
    def keep_house(self, task):
        task(self.clock.now())

    @rule()
    def pass_time(self):
        self.clock.advance(60)

    @rule()
    def move(self):
        flow.move("k", due_at=self.clock.now())

    @rule()
    def crash(self):
        replicas.reap()

    @rule()
    def let_the_standby_catch_up(self):
        self.standby = connection.savepoint(), self.sent

    @rule()
    def forget_the_last_commits(self):
        transaction.savepoint_rollback(self.standby[0])
        self.sent = self.standby[1]

    @invariant()
    def no_effect_is_doubled(self):
        self.each_effect_is_there_once()

    def each_effect_is_there_once(self):
        keys = list(Effect.objects.values_list("key", flat=True))
        assert len(keys) == len(set(keys))
        return keys


@pytest.mark.django_db
def test_workflows_keep_to_the_model():
    quick = settings(derandomize=True, deadline=None, max_examples=20, stateful_step_count=60)
    run_state_machine_as_test(Workflows, settings=quick)


def test_an_event_in_the_instant_in_which_the_job_goes_to_wait(db, clock):
    sent = flow.enqueue()
    waiting = run(*claim())
    sent.send("event"), inbox.wake(clock.now())
    attempts.store(waiting)
    assert len(claim()) == 1


def test_children_that_end_before_their_parent_has_gone_to_wait(db, clock):
    sent = flow.enqueue()
    for _ in range(ROUNDS):
        sent.send("event")
    waiting = run(*claim())
    attempts.store(*map(run, claim())), children.deliver(clock.now()), inbox.wake(clock.now())
    attempts.store(waiting)
    assert len(claim()) == 1


@pytest.mark.parametrize("then", ["step", "return", "mark"])
def test_no_run_goes_on_from_a_step_that_the_database_has_forgotten(db, clock, then):
    failovers = [True]

    @job(name="forgotten")
    def forgotten(ctx):
        ctx.step("first", int)
        standby = connection.savepoint()
        ctx.step("pay", lambda: note("pay"), atomic=True)
        if failovers and failovers.pop():
            transaction.savepoint_rollback(standby)
            ctx._execution.after_checkpoint()  # That has rolled back the runner's savepoint too.
        if then == "step":
            ctx.step("next", int)
        if then == "mark":
            with transaction.atomic():
                ctx.mark_done()

    sent = forgotten.enqueue()
    assert drain() == 2 and (sent._reload().state, Effect.objects.count()) == ("done", 1)
