"""Random lives of a few keys, against a model that knows only what each key is owed.

It runs the statements that a replica runs: PostgreSQL's own there, and the portable ones elsewhere.
"""

from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime, timedelta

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
from django_zmsched.store import pruning, replicas
from django_zmsched.store.jobs import claims, promotion
from django_zmsched.testing import FakeClock, drain
from tests.app.models import Effect
from tests.app.tasks import note
from tests.support import attempts

KEYS = st.sampled_from("ab")
DELAYS = st.sampled_from([0, 0, 0, 30, 86400 * 420]).map(lambda each: timedelta(seconds=each))
POLICY = {"attempts": 2, "backoff": Fixed(0), "dedupe_for": timedelta(days=100)}
failing = []


@job(name="atomic", atomic=True, **POLICY)
def atomic(ctx, version):
    note(ctx.job_id.hex, version)
    if failing:
        raise ValueError


@job(name="marking", **POLICY)
def marking(ctx, version):
    with transaction.atomic():
        note(ctx.job_id.hex, version)
        ctx.mark_done()
        if failing:
            raise ValueError
    return version


@job(name="plain", **POLICY)
def plain(version):
    """It has no effect, since that could happen more than once."""
    if failing:
        raise ValueError
    return version


@dataclass
class Owed:
    id: str
    due_at: datetime
    version: int
    state: str = "pending"
    attempts: int = 0
    #: The number of the claim that stands. Older ones are still out there, and may yet run.
    owner: int | None = None
    finished_at: datetime | None = None


class Jobs(RuleBasedStateMachine):
    task = atomic

    def __init__(self):
        super().__init__()
        self.transaction, self.clock = transaction.atomic(), FakeClock()
        self.transaction.__enter__(), self.clock.__enter__()
        self.owed, self.effects, self.version, self.claims = {}, set(), 0, 0
        #: What replicas have in memory, which no failover touches.
        self.unstarted, self.unwritten = [], []
        self.standby = None

    @initialize()
    def first_job(self):
        self.enqueue("a", timedelta(), replace=False)
        self.let_the_standby_catch_up()

    def teardown(self):
        try:
            self.crash()
            Job.objects.update(crashes=0)
            self.clock.advance(timedelta(days=421))
            drain()
            for owed in self.owed.values():
                if owed.state in ("pending", "running"):
                    self.end(owed, "done")
            self.each_effect_is_there_once()
        finally:
            self.clock.__exit__()
            transaction.set_rollback(True)
            self.transaction.__exit__(None, None, None)

    def end(self, owed, state):
        owed.state, owed.owner, owed.finished_at = state, None, self.clock.now()
        if state == "done" and self.task is not plain:
            self.effects.add((owed.id, str(owed.version)))

    def start_over(self, owed):
        owed.state, owed.owner, owed.attempts, owed.finished_at = "pending", None, 0, None

    def unfinished(self, key):
        return key in self.owed and self.owed[key].finished_at is None

    def owed_to(self, number):
        return next((each for each in self.owed.values() if each.owner == number), None)

    @rule(key=KEYS, delay=DELAYS, replace=st.booleans())
    def enqueue(self, key, delay, replace):
        self.version += 1
        sent = self.task.using(dedupe_key=key, delay=delay, replace=replace).enqueue(self.version)
        assert sent.created == (key not in self.owed)
        owed = self.owed.setdefault(key, Owed(sent.id.hex, self.clock.now() + delay, self.version))
        if replace and owed.state != "done":
            owed.due_at, owed.version = self.clock.now() + delay, self.version
            self.start_over(owed)

    @rule(key=KEYS, delay=DELAYS)
    def move(self, key, delay):
        assert self.task.move(key, due_at=self.clock.now() + delay) == self.unfinished(key)
        if self.unfinished(key):
            self.owed[key].due_at = self.clock.now() + delay
            self.start_over(self.owed[key])

    @rule(key=KEYS)
    def cancel(self, key):
        assert self.task.cancel(key) == self.unfinished(key)
        if self.unfinished(key):
            self.end(self.owed[key], "cancelled")

    @rule(key=KEYS)
    def replay(self, key):
        if (owed := self.owed.get(key)) and (found := self.task.find(key)):
            assert found.replay() == (owed.state == "dead")
            if owed.state == "dead":
                self.start_over(owed)

    @rule()
    def claim(self):
        promotion.promote(now := self.clock.now())
        taken = claims.claim("replica", "default", [self.task.name], 10)
        due = {k for k, owed in self.owed.items() if owed.state == "pending" and owed.due_at <= now}
        assert {each.dedupe_key for each in taken} == due  # Nothing early, and nothing forgotten.
        for each in taken:
            self.claims += 1
            self.unstarted.append((self.claims, each))
            self.owed[each.dedupe_key].state = "running"
            self.owed[each.dedupe_key].owner = self.claims

    @precondition(lambda self: self.unstarted)
    @rule(which=st.integers(0, 5), fails=st.booleans())
    def run_a_handler(self, which, fails):
        number, claim = self.unstarted.pop(which % len(self.unstarted))
        execution = JobExecution(claim, spec_of(self.task), 60, print)
        failing[:] = [True] * fails
        attempts.call(execution), failing.clear()
        result = attempts.conclude(execution)
        owed = self.owed_to(number)
        if self.task is plain or fails:
            verdict = "failed" if fails else "done"
        elif owed:
            verdict, owed.attempts = "marked", owed.attempts + 1
            self.end(owed, "done")
        else:
            verdict = "failed"  # Its marker was refused.
        self.unwritten.append((number, verdict, result))

    @precondition(lambda self: self.unwritten)
    @rule()
    def write_results(self):
        batch, self.unwritten = self.unwritten, []
        assert not attempts.store(*(result for *_, result in batch)).locked
        for number, verdict, _ in batch:
            if (owed := self.owed_to(number)) is None:
                continue
            if verdict == "marked":  # Its commit was forgotten, so it has to run again.
                if self.task is marking:
                    owed.state, owed.owner = "pending", None
                continue
            owed.attempts, owed.state, owed.owner = owed.attempts + 1, "pending", None
            if verdict == "done" or owed.attempts == 2:
                self.end(owed, "done" if verdict == "done" else "dead")

    @rule()
    def return_strays(self):
        held = dict(self.unstarted)
        held |= {number: result.claim for number, _, result in self.unwritten}
        claims.return_strays("replica", [claim.key for claim in held.values()])
        for owed in self.owed.values():
            if owed.state == "running" and owed.owner not in held:
                owed.state, owed.owner = "pending", None

    @rule()
    def crash(self):
        replicas.reap()
        for owed in self.owed.values():
            if owed.state == "running":
                owed.state, owed.owner = "pending", None

    @rule()
    def let_the_standby_catch_up(self):
        self.standby = connection.savepoint(), deepcopy((self.owed, self.effects))

    @rule()
    def forget_the_last_commits(self):
        """A failover. Replicas go on with what they hold, and tokens are given out again."""
        transaction.savepoint_rollback(self.standby[0])
        self.owed, self.effects = deepcopy(self.standby[1])
        self.prune()
        self.claim()

    @rule(days=st.sampled_from([0.001, 8, 95, 421]))
    def pass_time(self, days):
        self.clock.advance(timedelta(days=days))
        self.prune()

    def prune(self):
        list(pruning.prune())
        lapsed = self.clock.now() - timedelta(days=100)
        self.owed = {
            k: o for k, o in self.owed.items() if not o.finished_at or o.finished_at > lapsed
        }

    @invariant()
    def nothing_accepted_is_lost(self):
        stored = {
            j.dedupe_key: (j.id.hex, j.state, j.attempts, j.due_at) for j in Job.objects.all()
        }
        assert stored == {k: (o.id, o.state, o.attempts, o.due_at) for k, o in self.owed.items()}

    @invariant()
    def each_effect_is_there_once(self):
        assert sorted(Effect.objects.values_list("key", "detail")) == sorted(self.effects)


@pytest.mark.django_db
@pytest.mark.parametrize(
    "task",
    [atomic, *(pytest.param(each, marks=pytest.mark.slow) for each in (marking, plain))],
    ids=lambda task: task.name,
)
def test_jobs_keep_to_the_model(task, monkeypatch):
    monkeypatch.setattr(Jobs, "task", task)
    quick = settings(derandomize=True, deadline=None, max_examples=12, stateful_step_count=50)
    run_state_machine_as_test(Jobs, settings=quick)
