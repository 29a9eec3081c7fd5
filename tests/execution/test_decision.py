import pickle
from dataclasses import replace
from datetime import timedelta
from typing import get_args, get_type_hints

import pytest

from django_zmsched.execution.decision import decide
from django_zmsched.execution.outcome import Outcome, failure_of
from django_zmsched.store import transitions as to
from django_zmsched.store.records import LASTING, LOST_COMMIT, PASSING, Wait, aborted

MINUTE, BACKOFF = timedelta(minutes=1), timedelta(seconds=7)
RAISED = Outcome("raised", failure=failure_of(ValueError()))
CAUSE, WAIT = aborted("a cause"), Wait([], None)
EXHAUSTED = to.Dead("attempts-exhausted")
#: An outcome, its fate, and its fate in the last attempt if that differs.
FATES = [
    (Outcome("returned"), to.Done(), None),
    (Outcome("marked"), to.Marked(False), None),
    (Outcome("marked", is_stored=True), to.Marked(True), None),
    (Outcome("unstarted"), to.HandedBack(), None),
    (Outcome("unstarted", cause=CAUSE), to.HandedBack(CAUSE), None),
    (Outcome("setback", cause=CAUSE), to.SetBack(CAUSE, PASSING), None),
    (Outcome("setback", cause=CAUSE, is_lasting=True), to.SetBack(CAUSE, LASTING), None),
    (Outcome("revoked"), to.SetBack(LOST_COMMIT, PASSING), None),
    (Outcome("no-key", missing_key="0a1b2c3d"), to.LacksKey("0a1b2c3d"), None),
    (Outcome("snoozed", delay=MINUTE), to.Snoozed(MINUTE), None),
    (Outcome("waiting", wait=WAIT), to.Suspended(WAIT), None),
    (replace(RAISED, kind="rejected"), to.Rejected(), None),
    (RAISED, to.Retried(BACKOFF), EXHAUSTED),
    (replace(RAISED, kind="timed-out"), to.Retried(BACKOFF), EXHAUSTED),
    (replace(RAISED, kind="died"), to.Retried(BACKOFF), EXHAUSTED),
    (replace(RAISED, kind="fenced-out"), to.Retried(BACKOFF), EXHAUSTED),
    (replace(RAISED, delay=MINUTE), to.Retried(MINUTE), EXHAUSTED),
    (replace(RAISED, delay=timedelta()), to.Retried(timedelta()), EXHAUSTED),
    (replace(RAISED, fatal_reason="gave-up"), to.Dead("gave-up"), None),
]


@pytest.mark.parametrize(("outcome", "first", "last"), FATES)
def test_an_outcome_from_another_process_decides_the_first_and_last_attempt(outcome, first, last):
    received = pickle.loads(pickle.dumps(outcome))
    fates = [decide(received, lambda: BACKOFF, is_last=is_last) for is_last in (False, True)]
    assert fates == [first, last or first]


def test_every_kind_of_outcome_is_in_that_table():
    assert {each.kind for each, *_ in FATES} == set(get_args(get_type_hints(Outcome)["kind"]))


@pytest.mark.parametrize("kind", ["setback", "revoked", "fenced-out", "timed-out", "died"])
def test_a_run_that_was_cut_short_is_the_last_if_it_must_not_be_rerun(kind):
    fate = decide(replace(RAISED, kind=kind), pytest.fail, is_last=False, rerun=False)
    assert fate == to.Dead("crashed")
