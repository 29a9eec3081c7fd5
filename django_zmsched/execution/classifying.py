"""Turns what a handler returned or raised into an `Outcome`."""

from dataclasses import replace

from django.db import Error
from django.db.transaction import TransactionManagementError

from ..common import values
from ..declare.results import missing
from ..encryption import MissingKey, Unreadable
from ..exceptions import GiveUp, LeaseLost, Retry, Snooze, Waiting
from ..store import db, faults
from ..store.records import aborted
from . import expecting
from .jobs import JobExecution
from .outcome import UNSTARTED, Outcome, failure_of

_CHANGED_ITSELF = (
    "the handler cancelled, moved or replaced its own job, so its transaction was rolled back; "
    "raise Snooze to run again, or enqueue under another key"
)


def classify(job: JobExecution, error: BaseException | None) -> Outcome:
    """Return the outcome of a handler that has returned, raised `error`, or been aborted."""
    # Use what an isolated job's process reported, unless it timed out without marking itself done.
    if job.reported and (job.reported.kind == "marked" or not job.interruption):
        return job.reported
    try:
        return _classify(job, error)
    except BaseException as unreadable:  # Inspecting a user's error or result can itself raise.
        job.error = unreadable
        return Outcome("raised", failure=failure_of(unreadable))


def _classify(job: JobExecution, error: BaseException | None) -> Outcome:
    if job.began is None:
        return UNSTARTED if error is None else _raised(job, error)
    result_json, progress = job.result_json(), job.progress and job.progress_json()
    seconds = job.ended and job.ended - job.began
    if job.marker_sent and job.marker_stands():
        result_json = _result_after_marker(job, error)
        has_more = result_json or progress or not job.handler.returns_nothing
        # A workflow always writes to its row once more, even with nothing left to store. That write
        # checks that no checkpoint was lost in a database failover.
        is_stored = (job.atomic or not has_more) and not job.claim.checkpoints
        return Outcome("marked", result_json, progress, job.detail_json, seconds, is_stored)
    if job.interruption:
        outcome = Outcome("timed-out", failure=failure_of(job.interruption))
    elif job.fenced_out:
        outcome = Outcome("fenced-out", failure=failure_of(LeaseLost(_CHANGED_ITSELF)))
    elif job.signal.reason == "shutdown":
        outcome = Outcome("setback", cause=aborted("its replica shut down"))
    elif job.signal.reason is not None:
        outcome = Outcome("revoked")
    elif job.workflow and isinstance(halt := job.workflow.halted_with, Unreadable):
        outcome = _unreadable(halt)
    elif error is not None:
        outcome = _setback(job, error) or _raised(job, error)
    elif job.marker_sent:
        # `mark_done()` was called but we saw no commit, so fail the run. If it did commit after
        # all, the job is already done, and the write of this failure will match no row.
        lost = TransactionManagementError("the transaction of mark_done() was rolled back")
        outcome = Outcome("raised", failure=failure_of(lost))
    else:
        return Outcome("returned", result_json, progress, job.detail_json, seconds)
    if not job.rerun and job.marker_sent and isinstance(error, Error):
        # The handler did its work, and only the write that marks the job done failed. A retry would
        # repeat that work, which `rerun=False` forbids.
        outcome = replace(outcome, fatal_reason="crashed")
    return replace(
        outcome,
        failure=outcome.failure and outcome.failure._replace(step=_failed_step(job)),
        result_json=result_json,
        progress_json=progress,
        detail_json=job.detail_json,
        seconds=seconds,
    )


def _unreadable(error: Unreadable) -> Outcome:
    if isinstance(error, MissingKey):
        return Outcome("no-key", missing_key=error.fingerprint)
    return Outcome("raised", failure=failure_of(error), fatal_reason="damaged")


def _failed_step(job: JobExecution) -> str:
    if job.reported and job.reported.failure:  # Only an isolated job's own process knows its steps.
        return job.reported.failure.step
    return job.workflow.failed_step() if job.workflow else ""


def _result_after_marker(job: JobExecution, error: BaseException | None) -> str | None:
    has_returned = error is None and job.ended
    if job.result_json() or has_returned or job.handler.returns_nothing:
        return job.result_json()
    how = "was stopped" if error is None else f"raised {type(error).__qualname__}"
    return missing(f"the handler {how} after mark_done(), and so returned no result")


def _setback(job: JobExecution, raised: BaseException) -> Outcome | None:
    """Return an outcome that costs no attempt if the handler is not to blame, or else None."""
    if job.handler.adapter.outlives_process and isinstance(raised, SystemExit):
        return Outcome("setback", cause=failure_of(raised))
    if not isinstance(error := expecting.gravest(job, raised), Error):
        return None
    # A conflict while marking the job done is not the handler's fault. Under SERIALIZABLE
    # isolation, those UPDATEs can conflict even between unrelated jobs.
    contended = db.vendor().classify(error) == "contention"
    of_checkpoint = job.workflow and error in job.workflow.unrecorded
    if not (of_checkpoint or (contended and job.is_about_marker(error))):
        return None
    what = "a checkpoint" if of_checkpoint else "its completion"
    why = f"{what} could not be stored ({faults.summary(error)})"
    cause = failure_of(error)._replace(message=why)
    return Outcome("setback", cause=cause, is_lasting=not contended)


def _raised(job: JobExecution, raised: BaseException) -> Outcome:
    error = expecting.gravest(job, raised)
    try:
        after = getattr(error, "after", None) if isinstance(error, Retry | Snooze) else None
        delay = None if after is None else values.span(after, "after")
    except ValueError as unusable:
        raised = error = job.error = unusable
        delay = None
    revision = job.handler.adapter.revision(error)
    if isinstance(error, Snooze):
        return Outcome("snoozed", delay=delay, revision=revision)
    if isinstance(error, Waiting) and job.workflow and job.workflow.wait:
        return Outcome("waiting", wait=job.workflow.wait)
    failure = failure_of(raised, error)
    call = job.workflow.call_behind(error) if job.workflow else None
    if expecting.is_thrown(job, raised):
        return Outcome("rejected", failure=failure._replace(traceback=""), failed_call=call)
    outcome = Outcome("raised", failure=failure, delay=delay, revision=revision, failed_call=call)
    # A workflow wait's timeout is stored, so every retry would raise it again. Give up instead.
    if call and isinstance(error, TimeoutError):
        return replace(outcome, fatal_reason="gave-up")
    if job.payload_unfit:  # Bad arguments are retried: a replica with newer code may accept them.
        return replace(outcome, exhausted_reason="invalid-payload")
    group_is_named = raised is not error and isinstance(raised, job.spec.retry_on)
    retried = expecting.is_retried(job, error) or (group_is_named and not isinstance(error, GiveUp))
    return outcome if retried else replace(outcome, fatal_reason="gave-up")
