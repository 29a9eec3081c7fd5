"""One call of a job's handler: its options, its arguments, and marking the job done."""

import logging
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import Error

from .. import compat, encryption, payloads
from ..common import values
from ..declare.backoff import Exponential
from ..declare.jobspec import JobSpec
from ..declare.results import PENDING, dump, missing, unstorable
from ..declare.stored_options import NO_OPTIONS, StoredOptions
from ..exceptions import GiveUp, InvalidPayload, LeaseLost
from ..models import Batch
from ..store import db, faults
from ..store.jobs import claims, results
from ..store.records import Claim
from ..store.transitions import DONE, Transition
from . import observers
from .base import Execution
from .context import AbortSignal, Context, JobContext, abort
from .outcome import UNSTARTED, Outcome
from .workflows.branches import Branches
from .workflows.run import Workflow


class JobExecution(Execution):
    options = NO_OPTIONS
    progress: tuple[float, float | None] | None = None
    detail_json: str | None = None
    outcome = UNSTARTED
    #: For an isolated job: the outcome that its process sent, or the one we made if it died.
    reported: Outcome | None = None
    #: Whether we killed an isolated job's process because it did not stop when told to.
    killed = False
    logs_abort = True
    #: For a call of a bulk job: the items that were claimed for it, and those the handler gets.
    items: "Sequence[JobExecution]" = ()
    in_call: "Sequence[JobExecution]" = ()
    #: The monotonic time at which the claimed job began to wait for a free worker slot.
    offered_at = 0.0
    #: Whether the transaction in which `mark_done()` made the job done is known to have committed.
    committed = False
    #: These track a workflow's steps and waits. Each stays None until the handler needs it.
    workflow: Workflow | None = None
    branches: Branches | None = None
    marker_sent = fenced_out = payload_unfit = False
    _result_json: str | None = None
    _marker_error: Error | None = None
    #: Whether an atomic handler has returned, so that only `mark_done()` and the commit are left.
    _committing = False

    def __init__(
        self,
        claim: Claim,
        spec: JobSpec,
        lease: float,
        report_interruption: Callable[[Any], object],
    ) -> None:
        """Prepare the call of a claimed job. It raises if the row's options cannot be read."""
        self.claim, self.spec, self.lease = claim, spec, lease
        self.name, self.handler, self.atomic = spec.name, spec.handler, spec.atomic
        self.timeout, self.attempts_allowed = spec.timeout, spec.attempts
        self.signal, self.report_interruption = AbortSignal(), report_interruption
        self.rerun = spec.rerun
        #: The claim's texts. They are plain once `decrypt` has been called.
        self.payload_json, self.metadata_json = claim.payload_json, claim.metadata_json
        if claim.expires_at or not spec.rerun:
            self.records_start = True
        if claim.options_json:
            self.options = options = StoredOptions.decode(claim.options_json)
            self.attempts_allowed = options.attempts or spec.attempts
            if options.timeout is not None:
                self.timeout = None if options.timeout == math.inf else options.timeout

    def decrypt(self) -> None:
        """Decrypt an encrypted job's payload and metadata, or raise `Unreadable`."""
        metadata = self.metadata_json
        if self.claim.is_encrypted or self.spec.encrypted or encryption.is_encrypted(metadata):
            self.payload_json = encryption.decrypt_json(self.payload_json)
            self.metadata_json = metadata and encryption.decrypt_json(metadata)
            self.encrypt_writes()

    def encrypt_writes(self) -> None:
        """Have the store encrypt what this run writes, even if the job's row is plain."""
        if not self.claim.is_encrypted:
            self.claim = self.claim._replace(payload_json=encryption.encrypt(self.payload_json))

    @property
    def is_last_attempt(self) -> bool:
        return self.claim.attempts + 1 >= self.attempts_allowed

    def backoff(self) -> timedelta:
        """Return the delay before a retry. If the job's own function fails, the default is used."""
        attempt = self.claim.attempts + 1
        try:
            return values.span(self.spec.backoff(attempt), "the result of backoff")
        except BaseException as error:
            observers.log(logging.ERROR, self.context(), "has a backoff that failed", error)
            return timedelta(seconds=Exponential()(attempt))

    def wants_isolation(self) -> bool:
        own = self.options.isolated
        return self.spec.is_isolated(self.claim.queue) if own is None else own

    def context(self) -> JobContext:
        return JobContext(self)

    def arguments(self, *, as_stored: bool = False) -> dict[str, Any]:
        self.payload_unfit = True
        handler = self.handler
        arguments = handler.decode(self.payload_json)
        # If the arguments matched their type hints when enqueued, a mismatch now is an error.
        if handler.shapes and not as_stored:
            arguments = handler.loaded(arguments, strict=self.options.typed)
        self.payload_unfit = False
        return arguments

    def batch(self) -> Batch | None:
        # The batch's other fields load lazily, so that an async handler can get it with no query.
        id, joined = self.options.batch, self.options.batch_joined
        return Batch.from_db(db.alias(), ["id", "joined"], [id, joined]) if id else None

    def record_start(self) -> bool:
        try:
            return self._write_start()
        except Error as error:
            if faults.is_outage(error):
                self.lacks_connection = True  # The worker slot then pauses before its next job.
                why = f"could not record its start, and waits: {faults.summary(error)}"
                observers.log(logging.WARNING, self.context(), why)
            else:
                self.error = error
            return False

    def _write_start(self) -> bool:
        return claims.record_start(self.claim, rerun=self.spec.rerun)

    def refuse_in_bulk(self, what: str, instead: str) -> None:
        if self.spec.bulk:
            raise GiveUp(f"{self.name} is a bulk job, which has no {what}; {instead}")

    def call(self, ctx: Context) -> Any:
        # Register our commit hook before the handler can register any. If one of the handler's
        # hooks raises, Django skips all the later ones.
        if self.atomic:
            db.connection().on_commit(self._note_commit)
        handler, arguments = self.handler, self.arguments()
        args: list[Any] = [ctx] if handler.takes_context else []
        if handler.wrapper:
            args += handler.take_positional(arguments, self.options.positional)
        return handler.function(*args, **arguments)

    def accept_return(self) -> None:
        if self.timeout is not None:
            self.raise_if_timed_out()
        if self.workflow:
            self.workflow.raise_if_stopped()

    def note_checkpoint(self, claim: Claim) -> None:
        """Store the updated claim after a workflow checkpoint, and call `after_checkpoint`."""
        self.claim = claim
        if self.after_checkpoint:
            self.after_checkpoint()

    def guard_commit(self) -> None:
        # An aborted handler may have returned with its work half done. Raise to roll that back,
        # unless the handler itself has called `mark_done()`.
        if not self.marker_sent:
            self.signal.raise_if_aborted()
        self.result_json()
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
        # If the handler calls this twice, the second call may find the job already done. Accept
        # that only if we know that the first call's write is in effect. If its COMMIT got no reply,
        # we do not know, and so the update must find the job still running.
        again = self.marker_sent and self.marker_stands()
        self.marker_sent = True
        # If the handler will return its result only after this commit, store the placeholder
        # PENDING for now. An atomic job has already returned, so its result is stored here.
        comes_later = not (self.atomic or self.handler.returns_nothing)
        result_json = PENDING if comes_later else self._result_json
        written = result_json, self.progress_json(), self.detail_json
        done = Transition(self.claim, self.spec, DONE, *written)
        mark = partial(results.mark_done, done, self.lease, again=again, last=self._committing)
        self._send_marker(mark, f"job {self.claim.id}")
        if not self.atomic:
            db.connection().on_commit(self._note_commit)

    def _send_marker(self, mark: Callable[[], bool], whose: str) -> None:
        """Call `mark`, and raise `LeaseLost` if it finds that this worker has lost the claim."""
        try:
            marked = mark()
        except Error as error:
            self._marker_error = error
            raise
        if not marked:
            self.note_fenced_out()
            raise LeaseLost(f"the claim on {whose} is gone")

    def note_fenced_out(self) -> None:
        self.fenced_out = self.fenced_out or not self.signal.aborted
        abort(self.signal, "lease-lost")

    def marker_stands(self) -> bool:
        """Whether the write that `mark_done()` made is still in effect.

        It is if it has committed, or if its transaction is still open, as it is in a TestCase.
        """
        return self.committed or compat.awaits_commit(db.connection(), self._note_commit)

    def is_about_marker(self, error: Error) -> bool:
        """Whether the error came from `mark_done()`, or from the commit that follows it."""
        after_marker = self.marker_sent and self._marker_error is None
        return self._committing or after_marker or error is self._marker_error

    def _note_commit(self) -> None:
        self.committed = True

    def report_progress(self, done: float, total: float | None) -> None:
        self.progress = done, total

    def progress_json(self) -> str | None:
        return self.progress and payloads.encode(self.progress, "progress")

    def result_json(self) -> str | None:
        """Return the handler's result as JSON. It is encoded once, and the object is dropped."""
        if self.result is None:
            return self._result_json
        try:
            self._result_json = dump(self.handler, self.result)
        except Exception as error:
            why = str(error) if isinstance(error, InvalidPayload) else type(error).__name__
            observers.log(logging.WARNING, self.context(), f"is done, with no result kept: {why}")
            self._result_json = missing(unstorable(why))
        self.result = None
        return self._result_json
