"""An attempt taken apart, for tests that put something between its steps."""

from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution import attempt
from django_zmsched.execution.observers import Observers
from django_zmsched.execution.runners.inline import Inline
from django_zmsched.runtime.worker.intake import Intake
from django_zmsched.store.jobs import applying
from django_zmsched.store.transitions import DONE, Transition

QUIET = Observers(on_error=lambda *args: None)


def run(execution):
    """Call the handler in this thread, and return the transition."""
    return attempt.run(execution, Inline(), QUIET)


def call(execution):
    """Call the handler in this thread, and decide nothing yet."""
    if (runner := Inline()).start(execution):
        runner.call(execution)


def conclude(execution):
    return attempt.run(execution, None, QUIET)


def store(*transitions):
    return applying.apply(transitions, 60)


def done(claim, task):
    return Transition(claim, spec_of(task), DONE)


def claim_ahead(monkeypatch, jobs):
    """Have workers claim ahead as if so many quick jobs had just ended."""
    monkeypatch.setattr(Intake, "_pace_at", lambda self, now: jobs)
