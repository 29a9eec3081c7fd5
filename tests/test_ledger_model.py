"""Random lives of a few keys, against a model that knows only what each key is owed."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest
from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from django_zmsched import Fixed, job
from django_zmsched.models import Job
from django_zmsched.runtime import executor
from django_zmsched.runtime.attempt import Attempt, Owner
from django_zmsched.runtime.heartbeat import Heartbeat
from django_zmsched.runtime.observers import Observers
from django_zmsched.runtime.recorder import Recorder
from django_zmsched.store import claims, pruning, replicas, sweeps
from django_zmsched.testing import FakeClock, drain
from tests.app.models import Effect
from tests.app.tasks import note

KEYS = st.sampled_from("abc")
DELAYS = st.sampled_from([0, 0, 30, 86400 * 420]).map(lambda each: timedelta(seconds=each))
failing = []


@job(name="modelled", atomic=True, attempts=2, backoff=Fixed(0), dedupe_for=timedelta(days=100))
def modelled(ctx, version):
    note(ctx.job_id.hex, version)
    if failing:
        raise ValueError


@dataclass
class Owed:
    id: str
    due_at: datetime
    version: int
    state: str = "pending"
    attempts: int = 0
    #: The attempt whose claim stands. Older ones are still out there, and may yet run.
    owner: Attempt | None = None
    finished_at: datetime | None = None


class Ledger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.transaction, self.clock = transaction.atomic(), FakeClock()
        self.transaction.__enter__(), self.clock.__enter__()
        self.owed, self.effects, self.claimed, self.version = {}, set(), [], 0
        heartbeat = Heartbeat(self.clock, 60)
        self.recorder = Recorder(lambda: heartbeat, lambda: None)
        silent = Observers(on_error=lambda *args: None)
        self.owner = Owner(60, silent, self.recorder.submit, self.recorder.submit)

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
        if state == "done":
            self.effects.add((owed.id, str(owed.version)))

    def start_over(self, owed):
        owed.state, owed.owner, owed.attempts, owed.finished_at = "pending", None, 0, None

    def unfinished(self, key):
        return key in self.owed and self.owed[key].finished_at is None

    @rule(key=KEYS, delay=DELAYS, replace=st.booleans())
    def enqueue(self, key, delay, replace):
        self.version += 1
        sent = modelled.using(dedupe_key=key, delay=delay, replace=replace).enqueue(self.version)
        assert sent.created == (key not in self.owed)
        owed = self.owed.setdefault(key, Owed(sent.id.hex, self.clock.now() + delay, self.version))
        if replace and owed.state != "done":
            owed.due_at, owed.version = self.clock.now() + delay, self.version
            self.start_over(owed)

    @rule(key=KEYS, delay=DELAYS)
    def move(self, key, delay):
        assert modelled.move(key, due_at=self.clock.now() + delay) == self.unfinished(key)
        if self.unfinished(key):
            self.owed[key].due_at = self.clock.now() + delay
            self.start_over(self.owed[key])

    @rule(key=KEYS)
    def cancel(self, key):
        assert modelled.cancel(key) == self.unfinished(key)
        if self.unfinished(key):
            self.end(self.owed[key], "cancelled")

    @rule(key=KEYS)
    def replay(self, key):
        if owed := self.owed.get(key):
            assert modelled.find(key).replay() == (owed.state == "dead")
            if owed.state == "dead":
                self.start_over(owed)

    @rule()
    def claim(self):
        sweeps.promote(now := self.clock.now())
        taken = claims.claim("replica", "default", ["modelled"], 10)
        due = {k for k, owed in self.owed.items() if owed.state == "pending" and owed.due_at <= now}
        assert {each.dedupe_key for each in taken} == due  # Nothing early, and nothing forgotten.
        for each in taken:
            self.claimed.append(attempt := Attempt(each, modelled._spec, self.owner))
            self.owed[each.dedupe_key].state, self.owed[each.dedupe_key].owner = "running", attempt

    @precondition(lambda self: self.claimed)
    @rule(which=st.integers(0, 5), fails=st.booleans())
    def finish(self, which, fails):
        attempt = self.claimed.pop(which % len(self.claimed))
        failing[:] = [True] * fails
        executor.run_here(attempt), attempt.end(), self.recorder.flush(), failing.clear()
        owed = self.owed.get(attempt.claim.dedupe_key)
        if owed and owed.owner is attempt:
            owed.attempts, owed.state, owed.owner = owed.attempts + 1, "pending", None
            if not fails or owed.attempts == 2:
                self.end(owed, "dead" if fails else "done")

    @rule()
    def crash(self):
        replicas.reap()
        for owed in self.owed.values():
            if owed.state == "running":
                owed.state, owed.owner = "pending", None

    @rule(days=st.sampled_from([0.001, 8, 95, 421]))
    def pass_time_and_prune(self, days):
        self.clock.advance(timedelta(days=days))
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
def test_the_ledger_keeps_to_its_model():
    quick = settings(derandomize=True, deadline=None, max_examples=25, stateful_step_count=50)
    run_state_machine_as_test(Ledger, settings=quick)
