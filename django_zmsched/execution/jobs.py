"""One attempt of a job: its arguments, its completion marker, and its outcome."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from django.db import Error, InterfaceError, OperationalError
from django.db.transaction import TransactionManagementError

from .. import compat, payloads
from ..common import values
from ..declare.jobspec import JobSpec
from ..declare.prepared import dedupe_seconds
from ..declare.results import PENDING, dump, missing, unstorable
from ..exceptions import GiveUp, InvalidPayload, LeaseLost, Retry, Snooze, Waiting
from ..models import Batch
from ..store import db, faults
from ..store.jobs import claims, results
from ..store.records import Claim, Revision, Success
from . import errors, observers
from .base import Execution
from .context import AbortSignal, Context, JobContext, abort
from .outcome import UNSTARTED, Outcome, failure_of
from .workflows.branches import Branches
from .workflows.run import Workflow

_CHANGED_ITSELF = (
    "the handler cancelled, moved or replaced its own job, so its transaction was rolled back; "
    "raise Snooze to run again, or enqueue under another key"
)


class JobExecution(Execution):
    options: dict[str, Any] = {}
    progress: tuple[float, float | None] | None = None
    detail_json: str | None = None
    #: For a handler to set before it raises `Retry` or `Snooze`.
    revision: Revision | None = None
    #: The monotonic time at which it was offered to the slots.
    offered_at = 0.0
    #: Whether the completion marker is known to have committed.
    committed = False
    #: Made when the handler first needs it.
    workflow: Workflow | None = None
    branches: Branches | None = None
    marker_sent = _fenced_out = _payload_unfit = False
    _result_json: str | None = None
    _marker_error: Error | None = None
    #: Whether an atomic handler has returned, so that all that is left is ours.
    _committing = False

    def __init__(
        self,
        claim: Claim,
        spec: JobSpec,
        lease: float,
        report_interruption: Callable[[Any], object],
    ) -> None:
        """Raises if the row's options cannot be read."""
        self.claim, self.spec, self.lease = claim, spec, lease
        self.name, self.handler, self.atomic = spec.name, spec.handler, spec.atomic
        self.timeout, self.attempts_allowed = spec.timeout, spec.attempts
        self.signal, self.report_interruption = AbortSignal(), report_interruption
        self.rerun = spec.rerun
        if claim.expires_at or not spec.rerun:
            self.records_start = True
        if claim.options_json:
            self.options = options = values.mapping(payloads.decode(claim.options_json), "options")
            timeout = options.get("timeout", spec.timeout)
            self.timeout = None if timeout is None else values.seconds(timeout, "timeout")
            self.attempts_allowed = values.count(options.get("attempts", spec.attempts), "attempts")

    def wants_isolation(self) -> bool:
        return bool(self.options.get("isolated", self.spec.is_isolated(self.claim.queue)))

    def context(self) -> JobContext:
        return JobContext(self)

    def arguments(self, *, as_stored: bool = False) -> dict[str, Any]:
        self._payload_unfit = True
        handler = self.handler
        arguments = handler.decode(self.claim.payload_json)
        if handler.shapes and not as_stored:  # If they fitted when stored, they have to now.
            arguments = handler.loaded(arguments, strict="typed" in self.options)
        self._payload_unfit = False
        return arguments

    def batch(self) -> Batch | None:
        # Its other fields load on first use, so that an async handler can ask for its jobs.
        id = self.options.get("batch")
        joined = self.options.get("batch_joined")
        return Batch.from_db(db.alias(), ["id", "joined"], [id, joined]) if id else None

    def record_start(self) -> bool:
        try:
            return claims.record_start(self.claim, rerun=self.spec.rerun)
        except Error as error:
            if faults.is_outage(error):
                self.lacks_connection = True  # So that its slot rests.
                why = f"could not record its start, and waits: {faults.summary(error)}"
                observers.log(logging.WARNING, self.context(), why)
            else:
                self.error = error
            return False

    def call(self, ctx: Context) -> Any:
        if self.atomic:  # Ahead of the handler's own hooks, one of which may raise.
            db.connection().on_commit(self._note_commit)
        handler, arguments = self.handler, self.arguments()
        args: list[Any] = [ctx] if handler.takes_context else []
        if handler.wrapper:
            args += handler.take_positional(arguments, self.options.get("positional", 0))
        return handler.function(*args, **arguments)

    def accept_return(self) -> None:
        if self.timeout is not None:
            self.raise_if_timed_out()
        if self.workflow:
            self.workflow.raise_if_stopped()

    def note_checkpoint(self, claim: Claim) -> None:
        """`claim` is what ours has become by it."""
        self.claim = claim
        if self.after_checkpoint:
            self.after_checkpoint()

    def guard_commit(self) -> None:
        if not self.marker_sent:  # The handler may have seen the signal and returned early.
            self.signal.raise_if_aborted()
        self._encode_result()
        self._committing = True
        self.mark_done()

    def mark_done(self) -> None:
        db.require_transaction("mark_done()")
        if self.workflow:
            self.workflow.raise_if_stopped()
        try:
            self.raise_if_timed_out()
        except TimeoutError as error:
            raise LeaseLost(f"the claim is gone: {error}") from None
        # If the answer to an earlier COMMIT was lost, we cannot tell, and the row decides.
        again = self.marker_sent and self._marker_stands()
        self.marker_sent = True
        seconds = dedupe_seconds_of(self.claim, self.spec)
        # An atomic job's last marker has the result, and commits with any earlier one.
        comes_later = not (self.atomic or self.handler.returns_nothing)
        result_json = PENDING if comes_later else self._result_json
        success = Success(self.claim, result_json, self.progress_json(), seconds)
        try:
            marked = results.mark_done(
                success, self.lease, self.detail_json, again=again, last=self._committing
            )
        except Error as error:
            self._marker_error = error
            raise
        if not marked:
            self.note_fenced_out()
            raise LeaseLost(f"the claim on job {self.claim.id} is gone")
        if not self.atomic:
            db.connection().on_commit(self._note_commit)

    def note_fenced_out(self) -> None:
        self._fenced_out = self._fenced_out or not self.signal.aborted
        abort(self.signal, "lease-lost")

    def _marker_stands(self) -> bool:
        """It has committed, or will with a transaction that is still open, such as a TestCase's."""
        return self.committed or compat.awaits_commit(db.connection(), self._note_commit)

    def _note_commit(self) -> None:
        self.committed = True

    def report_progress(self, done: float, total: float | None) -> None:
        self.progress = done, total

    def progress_json(self) -> str | None:
        return self.progress and payloads.encode(self.progress, "progress")

    def _encode_result(self) -> None:
        if self.result is None:
            return
        try:
            self._result_json = dump(self.handler, self.result)
        except Exception as error:
            why = str(error) if isinstance(error, InvalidPayload) else type(error).__name__
            observers.log(logging.WARNING, self.context(), f"is done, with no result kept: {why}")
            self._result_json = missing(unstorable(why))
        self.result = None

    def outcome(self, error: BaseException | None) -> Outcome:
        """Given that the handler has returned, raised `error`, or been aborted."""
        if self.began is None:
            return UNSTARTED if error is None else self._raised(error)
        if self.result is not None:
            self._encode_result()
        progress = self.progress and self.progress_json()
        seconds = self.ended and self.ended - self.began
        if self.marker_sent and self._marker_stands():
            return Outcome("marked", self._result_after_marker(error), progress, seconds)
        if self.interruption:
            outcome = Outcome("timed-out", failure=failure_of(self.interruption))
        elif self._fenced_out:
            outcome = Outcome("fenced-out", failure=failure_of(LeaseLost(_CHANGED_ITSELF)))
        elif self.signal.reason is not None:
            outcome = Outcome("stopped" if self.signal.reason == "shutdown" else "revoked")
        elif error is not None:
            outcome = self._setback(error) or self._raised(error)
        elif self.marker_sent:
            # If the marker did commit, the row says so and the failure is not written.
            lost = TransactionManagementError("the transaction of mark_done() was rolled back")
            outcome = Outcome("raised", failure=failure_of(lost))
        else:
            return Outcome("returned", self._result_json, progress, seconds)
        if not self.spec.rerun and self.marker_sent and isinstance(error, Error):
            # The handler has had its effect, and only the record of that has failed.
            outcome = outcome._replace(fatal_reason="crashed")
        return outcome._replace(
            result_json=self._result_json, progress_json=progress, seconds=seconds
        )

    def _result_after_marker(self, error: BaseException | None) -> str | None:
        has_returned = error is None and self.ended
        if self._result_json or has_returned or self.handler.returns_nothing:
            return self._result_json
        how = "was stopped" if error is None else f"raised {type(error).__qualname__}"
        return missing(f"the handler {how} after mark_done(), and so returned no result")

    def _setback(self, raised: BaseException) -> Outcome | None:
        """Return the outcome if the error spends no attempt, as when a write of ours has failed."""
        if self.handler.outlives_process and isinstance(raised, SystemExit):
            return Outcome("outlived", setback=failure_of(raised))
        error = errors.gravest(raised, self._is_retried, self.spec.throws)
        if not isinstance(error, Error):
            return None
        # Under SERIALIZABLE, neighbours' markers conflict though their handlers do not.
        contended = db.vendor().classify(error) == "contention"
        after_marker = self.marker_sent and self._marker_error is None
        of_marker = self._committing or after_marker or error is self._marker_error
        of_checkpoint = self.workflow and error in self.workflow.unrecorded
        if not (of_checkpoint or (of_marker and contended)):
            return None
        what = "a checkpoint" if of_checkpoint else "its completion"
        why = f"{what} could not be stored ({faults.summary(error)})"
        setback = failure_of(error)._replace(message=why)
        return Outcome("contended" if contended else "unrecorded", setback=setback)

    def _raised(self, raised: BaseException) -> Outcome:
        error = errors.gravest(raised, self._is_retried, self.spec.throws)
        try:
            after = getattr(error, "after", None) if isinstance(error, Retry | Snooze) else None
            delay = None if after is None else values.span(after, "after")
        except ValueError as unusable:
            raised = error = self.error = unusable
            delay = None
        if isinstance(error, Snooze):
            return Outcome("snoozed", delay=delay, revision=self.revision)
        if isinstance(error, Waiting) and self.workflow and self.workflow.wait:
            return Outcome("waiting", wait=self.workflow.wait)
        failure = failure_of(raised, error)
        call = self.workflow.call_behind(error) if self.workflow else None
        if self.expects(raised):
            return Outcome("rejected", failure=failure._replace(traceback=""), failed_call=call)
        outcome = Outcome("raised", failure=failure, delay=delay, revision=self.revision)
        if call:
            outcome = outcome._replace(failed_call=call)
            if isinstance(error, TimeoutError):  # Each retry would end the same.
                return outcome._replace(fatal_reason="gave-up")
        if self._payload_unfit:  # It is retried, since a replica with newer code may take it.
            return outcome._replace(exhausted_reason="invalid-payload")
        group_is_named = raised is not error and isinstance(raised, self.spec.retry_on)
        retried = self._is_retried(error) or (group_is_named and not isinstance(error, GiveUp))
        return outcome if retried else outcome._replace(fatal_reason="gave-up")

    def expects(self, raised: BaseException) -> bool:
        """Whether the job `throws` it. However wide that is, it covers no error of ours."""
        if not self.spec.throws or self._payload_unfit or self.signal.aborted:
            return False
        error = errors.gravest(raised, self._is_retried, self.spec.throws)
        if self.workflow and error is self.workflow.halted_with:
            return False
        ours = errors.asks_to_run_again(error) or self._broke_under_us(error)
        return errors.is_listed(error, self.spec.throws) and not ours

    def _broke_under_us(self, error: BaseException) -> bool:
        """A connection that breaks under our transaction or marker is not the handler's fault."""
        in_ours = self.atomic or self.marker_sent or self.workflow
        return bool(in_ours) and isinstance(error, OperationalError | InterfaceError)

    def _is_retried(self, error: BaseException) -> bool:
        if isinstance(error, GiveUp):
            return False
        if self._broke_under_us(error):
            return True
        # We did not abort it, so a task that it awaited was cancelled. That is an error like any.
        kind = Exception if isinstance(error, asyncio.CancelledError) else type(error)
        return issubclass(kind, (Retry, Snooze, *self.spec.retry_on)) or isinstance(
            error, self.spec.retry_on
        )


def dedupe_seconds_of(claim: Claim, spec: JobSpec) -> int:
    return dedupe_seconds(spec.dedupe_for) if claim.dedupe_key else 0
