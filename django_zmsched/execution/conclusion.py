"""From an attempt's outcome to the result that the writer stores, telling observers on the way."""

import logging
from dataclasses import dataclass
from datetime import timedelta

from ..common import values
from ..declare.backoff import Exponential
from ..declare.jobspec import JobSpec
from ..store.records import Claim
from . import errors
from .decision import DONE, Decision, decide
from .jobs import JobExecution
from .observers import Observers, log
from .outcome import UNSTARTED, Outcome, failure_of


@dataclass(slots=True)
class Result:
    claim: Claim
    spec: JobSpec
    decision: Decision
    outcome: Outcome = UNSTARTED


def conclude(execution: JobExecution, observers: Observers) -> Result:
    """For a handler that has ended or was never called. It runs users' code, and never raises."""
    result = conclude_quietly(execution)
    if result.decision is not DONE or execution.error is not None:
        _report(execution, result, observers)
    return result


def conclude_quietly(execution: JobExecution) -> Result:
    try:
        return result_of(execution)
    except BaseException as error:
        # An exception's own attributes can raise, and so can a result's.
        execution.error = error
        return _decided(execution, Outcome("raised", failure=failure_of(error)))


def result_of(execution: JobExecution) -> Result:
    return _decided(execution, execution.outcome(execution.error))


def damaged(claim: Claim, spec: JobSpec, error: BaseException) -> Result:
    """For a claim whose columns make no sense."""
    outcome = Outcome("raised", failure=failure_of(error))
    return Result(claim, spec, Decision("dead", "damaged"), outcome)


def _decided(execution: JobExecution, outcome: Outcome) -> Result:
    attempt = execution.claim.attempts + 1
    decision = decide(outcome, attempt, execution.attempts_allowed, rerun=execution.spec.rerun)
    if decision.step == "retry" and decision.delay is None:
        decision = decision._replace(delay=_backoff(execution, attempt))
    if execution.detail_json and not outcome.detail_json:
        outcome = outcome._replace(detail_json=execution.detail_json)
    return Result(execution.claim, execution.spec, decision, outcome)


def _backoff(execution: JobExecution, attempt: int) -> timedelta:
    try:
        return values.span(execution.spec.backoff(attempt), "the result of backoff")
    except BaseException as error:
        log(logging.ERROR, execution.context(), "has a backoff that failed", error)
        return timedelta(seconds=Exponential()(attempt))


def _report(execution: JobExecution, result: Result, observers: Observers) -> None:
    ctx, error, decision = execution.context(), execution.error, result.decision
    if result.outcome.kind == "unstarted":
        return
    if execution.signal.aborted:
        if decision is not DONE:
            log(logging.INFO, ctx, f"was aborted: {execution.signal.reason}")
    elif error is None:
        return
    elif decision.step == "done":
        observers.failed(ctx, error, " after it was marked done")
    elif decision.step == "rejected":
        log(logging.INFO, ctx, f"was rejected: {type(error).__qualname__}")
    elif decision.step == "dead":
        observers.failed(ctx, error, f", and is dead: {decision.detail}")
    elif decision.step == "retry" and errors.asks_to_run_again(error):
        log(logging.INFO, ctx, "asked to be retried")
    elif decision.step == "retry" and decision.delay is not None:
        observers.failed(ctx, error, f", and is retried in {decision.delay.total_seconds():.1f} s")
