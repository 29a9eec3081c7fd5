"""Runs one attempt of a job, and returns a `Transition`: the change to write to the job's row."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

from ..store import transitions as to
from ..store.transitions import DONE, Transition
from . import errors, expecting
from .base import Runner
from .bulk import BulkExecution
from .classifying import classify
from .context import AbortSignal
from .decision import decide, decide_for_several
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
    fate = _decide(job, outcome, job.backoff)
    if fate is not DONE or job.error is not None:
        _report(job, fate, observers)
    return _transition(job, outcome, fate)


def overdue(job: JobExecution) -> Transition:
    """Return the row change that uses up an attempt while a timed-out handler is still running."""
    return _transition(job, classify(job, None), to.Overdue())


def abandoned(job: JobExecution) -> Transition:
    """Return the row change for a job whose handler still runs after a shutdown aborted it."""
    outcome = classify(job, job.error)
    return _transition(job, outcome, _decide(job, outcome, job.backoff))


def final_outcome(job: JobExecution, error: BaseException | None) -> Outcome | None:
    """Return the outcome if it will make the job done or dead, or else None. For middleware."""
    outcome = classify(job, error)
    fate = _decide(job, outcome, timedelta)
    is_final = isinstance(fate, to.Done | to.Marked | to.Dead) and outcome.kind != "fenced-out"
    return outcome if is_final else None


def for_each_item(job: JobExecution, whole: Transition, observers: Observers) -> list[Transition]:
    """Turn the transition of a bulk job's call as a whole into one for each of its items."""
    assert isinstance(job, BulkExecution)
    has_returned = isinstance(whole.fate, to.Done | to.Marked)
    found = []
    for item in job.items:
        if item in job.strangers:
            found.append(Transition(item.claim, job.spec, to.Regrouped(job.strangers[item])))
        elif item.error is not None and (has_returned or item.payload_unfit):
            # Its own error decides, even if the call was aborted later.
            item.began, item.ended, item.signal = job.began, job.ended, AbortSignal()
            found.append(run(item, None, observers))
        elif has_returned:
            result_json = item.result_json()
            found.append(
                Transition(item.claim, job.spec, whole.fate, result_json, None, None, whole.seconds)
            )
        else:
            found.append(replace(whole, claim=item.claim))
    return found


def _decide(job: JobExecution, outcome: Outcome, backoff: Callable[[], timedelta]) -> to.Fate:
    if job.in_call and len(job.in_call) > 1:
        return decide_for_several(outcome, backoff, len(job.in_call))
    return decide(outcome, backoff, is_last=job.is_last_attempt, rerun=job.rerun)


def _transition(job: JobExecution, outcome: Outcome, fate: to.Fate) -> Transition:
    return Transition(
        job.claim,
        job.spec,
        fate,
        outcome.result_json,
        outcome.progress_json,
        outcome.detail_json,
        outcome.seconds,
        None if type(fate) is to.Split else outcome.failure,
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
    elif isinstance(fate, to.Split):
        when = f"in smaller sets in {fate.delay.total_seconds():.1f} s"
        if errors.asks_to_run_again(error) or expecting.is_thrown(job, error):
            log(
                logging.INFO, ctx, f"runs again with the other {fate.among - 1} of its call, {when}"
            )
        else:
            observers.failed(ctx, error, f" in a call of {fate.among}, which is retried {when}")
    elif isinstance(fate, to.Rejected):
        log(logging.INFO, ctx, f"was rejected: {type(error).__qualname__}")
    elif isinstance(fate, to.Dead):
        observers.failed(ctx, error, f", and is dead: {fate.reason}")
    elif isinstance(fate, to.Retried) and errors.asks_to_run_again(error):
        log(logging.INFO, ctx, "asked to be retried")
    elif isinstance(fate, to.Retried):
        observers.failed(ctx, error, f", and is retried in {fate.delay.total_seconds():.1f} s")
