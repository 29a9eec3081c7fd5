import pickle
from datetime import timedelta

import pytest

from django_zmsched.execution.decision import Decision, decide
from django_zmsched.execution.outcome import Outcome, failure_of

MINUTE = timedelta(minutes=1)
RAISED = Outcome("raised", failure=failure_of(ValueError()))


@pytest.mark.parametrize(
    ("outcome", "first", "last"),
    [
        (Outcome("returned"), ("done",), ("done",)),
        (Outcome("marked"), ("done",), ("done",)),
        (Outcome("unstarted"), ("unstarted",), ("unstarted",)),
        (Outcome("stopped"), ("handed-back",), ("handed-back",)),
        (Outcome("revoked"), ("handed-back",), ("handed-back",)),
        (Outcome("snoozed", delay=MINUTE), ("snoozed", "", MINUTE), ("snoozed", "", MINUTE)),
        (RAISED, ("retry",), ("dead", "attempts-exhausted")),
        (RAISED._replace(kind="timed-out"), ("retry",), ("dead", "attempts-exhausted")),
        (RAISED._replace(delay=MINUTE), ("retry", "", MINUTE), ("dead", "attempts-exhausted")),
        (RAISED._replace(fatal_reason="gave-up"), ("dead", "gave-up"), ("dead", "gave-up")),
    ],
)
def test_an_outcome_from_another_process_decides_the_first_and_last_attempt(outcome, first, last):
    received = pickle.loads(pickle.dumps(outcome))
    assert [decide(received, n, 3) for n in (1, 3)] == [Decision(*first), Decision(*last)]


@pytest.mark.parametrize("kind", ["stopped", "revoked", "contended", "timed-out", "died"])
def test_a_run_that_was_cut_short_is_the_last_if_it_must_not_be_rerun(kind):
    assert decide(RAISED._replace(kind=kind), 1, 3, rerun=False) == Decision("dead", "crashed")
