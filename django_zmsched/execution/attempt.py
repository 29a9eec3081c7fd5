"""Runs one attempt of a job, and returns a `Transition`: the change to write to the job's row."""

import logging
from datetime import timedelta

from ..store import transitions as to
from ..store.transitions import DONE, Transition
from . import errors
from .base import Runner
from .classifying import classify
from .decision import decide
from .jobs import JobExecution
from .observers import Observers, log
from .outcome import Outcome


def run(job: JobExecution, runner: Runner | None, observers: Observers) -> Transition:
    """Make one attempt, and return what is to be stored, whatever users' code raises.

    `runner` is None to skip calling the handler, as when it has already run on the event loop.
    """
    if runner:
        if runner.start(job):
            runner.call(job)
        runner.clean_up(job)
    job.await_report()
    outcome = job.outcome = classify(job, job.error)
    fate = decide(outcome, job.backoff, is_last=job.is_last_attempt, rerun=job.rerun)
    if fate is not DONE or job.error is not None:
        _report(job, fate, observers)
    return _transition(job, outcome, fate)


def overdue(job: JobExecution) -> Transition:
    """Return the row change that uses up an attempt while a timed-out handler is still running."""
    return _transition(job, classify(job, None), to.Overdue())


def abandoned(job: JobExecution) -> Transition:
    """Return the row change for a job whose handler still runs after a shutdown aborted it."""
    outcome = classify(job, job.error)
    fate = decide(outcome, job.backoff, is_last=job.is_last_attempt, rerun=job.rerun)
    return _transition(job, outcome, fate)


def final_outcome(job: JobExecution, error: BaseException | None) -> Outcome | None:
    """Return the outcome if it will make the job done or dead, or else None. For middleware."""
    outcome = classify(job, error)
    fate = decide(outcome, timedelta, is_last=job.is_last_attempt, rerun=job.rerun)
    is_final = isinstance(fate, to.Done | to.Marked | to.Dead) and outcome.kind != "fenced-out"
    return outcome if is_final else None


def _transition(job: JobExecution, outcome: Outcome, fate: to.Fate) -> Transition:
    return Transition(
        job.claim,
        job.spec,
        fate,
        outcome.result_json,
        outcome.progress_json,
        outcome.detail_json,
        outcome.seconds,
        outcome.failure,
        outcome.kind == "timed-out",
        job.killed,
        outcome.kind in ("revoked", "fenced-out"),
    )


def _report(job: JobExecution, fate: to.Fate, observers: Observers) -> None:
    ctx, error = job.context(), job.error
    is_done = isinstance(fate, to.Done | to.Marked)
    if isinstance(fate, to.HandedBack):
        return
    if job.signal.aborted:
        if not is_done and job.logs_abort:
            log(logging.INFO, ctx, f"was aborted: {job.signal.reason}")
    elif error is None:
        return
    elif is_done:
        observers.failed(ctx, error, " after it was marked done")
    elif isinstance(fate, to.Rejected):
        log(logging.INFO, ctx, f"was rejected: {type(error).__qualname__}")
    elif isinstance(fate, to.Dead):
        observers.failed(ctx, error, f", and is dead: {fate.reason}")
    elif isinstance(fate, to.Retried) and errors.asks_to_run_again(error):
        log(logging.INFO, ctx, "asked to be retried")
    elif isinstance(fate, to.Retried):
        observers.failed(ctx, error, f", and is retried in {fate.delay.total_seconds():.1f} s")
