"""One claim on a job, from the claim to the verdict on it."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from django.db import InterfaceError, OperationalError
from django.db.transaction import TransactionManagementError

from .. import payloads, values
from ..backoff import Exponential
from ..context import AbortSignal, Claim, Context, JobContext
from ..exceptions import GiveUp, InvalidPayload, LeaseLost, Retry, Snooze
from ..jobspec import JobSpec
from ..models import Batch
from ..prepared import dedupe_seconds
from ..store import claims, db, lifecycle
from ..store.lifecycle import Failure
from . import observers
from .executor import Execution
from .observers import Observers


class Verdict(NamedTuple):
    """What is to become of a claim. `verdicts.apply` knows the kinds."""

    kind: str
    reason: str = ""
    delay: timedelta = timedelta()
    failure: Failure | None = None


DONE, REVOKED, UNSTARTED = Verdict("done"), Verdict("revoked"), Verdict("unstarted")
HANDED_BACK = Verdict("handed-back")
_CONNECTION_ERRORS = (OperationalError, InterfaceError)


class Owner(NamedTuple):
    """What the attempts of one worker share."""

    lease: float
    told: Observers
    #: Has a timeout written at once.
    timed_out: Callable[["Attempt"], object]
    ended: Callable[["Attempt"], object]


class Attempt(Execution):
    options: dict[str, Any] = {}
    progress: tuple[float, float | None] | None = None
    verdict: Verdict | None = None
    timeout_failure: Failure | None = None
    result_json: str | None = None
    #: Whether the completion marker was asked for, and whether it is known to have committed.
    marked = committed = False
    _unfit = False

    def __init__(self, claim: Claim, spec: JobSpec, owner: Owner) -> None:
        self.claim, self.spec, self._owner = claim, spec, owner
        self.name, self.handler, self.atomic = spec.name, spec.handler, spec.atomic
        self.timeout = spec.timeout
        self.signal = AbortSignal()
        if claim.options_json:
            try:
                self.options = dict(payloads.decode(claim.options_json))
            except (ValueError, TypeError):
                self.options = {}
            self.timeout = self.options.get("timeout", spec.timeout)

    @property
    def key(self) -> tuple[str, int]:
        return self.claim.id, self.claim.token

    @property
    def allowed(self) -> int:
        return int(self.options.get("attempts", self.spec.attempts))

    def objection(self) -> Verdict | None:
        """Why the job must not run, if there is a reason."""
        claim = self.claim
        if claim.expires_at and claim.started_at and claim.expires_at <= claim.started_at:
            return Verdict("cancelled", "expired")
        if claim.crashes >= lifecycle.CRASHED:
            return Verdict("dead", "crashed")
        if claim.attempts and claim.attempts >= self.allowed:  # Its last timeout outlived it.
            return Verdict("dead", "attempts-exhausted")
        if self.spec.limit:
            try:
                limit_key = self.spec.limit_key(self.arguments())
            except InvalidPayload as error:
                return self._failed(error)
            if limit_key and limit_key != claim.limit_key:
                return Verdict("refile", limit_key)
        return None

    def context(self) -> JobContext:
        return JobContext(self)

    def arguments(self) -> dict[str, Any]:
        self._unfit = True
        stored = self.claim.payload_json
        arguments: dict[str, Any] = {} if stored == "{}" else payloads.decode(stored)
        self.handler.check(arguments)
        self._unfit = False
        return arguments

    def call(self, ctx: Context) -> Any:
        if self.atomic:  # Ahead of the handler's own hooks, one of which may raise.
            db.connection().on_commit(self._commit)
        if self.handler.takes_context:
            return self.handler.function(ctx, **self.arguments())
        return self.handler.function(**self.arguments())

    def batch(self) -> Batch | None:
        # Its other fields load on first use, so that an async handler can ask for its jobs.
        id = self.options.get("batch")
        return Batch.from_db(db.alias(), ["id"], [id]) if id else None

    def success(self) -> claims.Success:
        seconds = dedupe_seconds(self.spec.dedupe_for) if self.claim.dedupe_key else 0
        return claims.Success(self.claim.id, self.claim.token, self.result_json, seconds)

    @property
    def progress_json(self) -> str | None:
        return self.progress and payloads.encode(self.progress, "progress")

    def mark_done(self) -> None:
        db.require_transaction("mark_done()")
        try:
            self.check_timeout()
        except TimeoutError as error:
            raise LeaseLost(f"the claim is gone: {error}") from None
        self.marked = True
        if not claims.mark_done(self.claim, self.success(), self.progress_json, self._owner.lease):
            self.signal._abort("lease-lost")
            raise LeaseLost(f"the claim on job {self.claim.id} is gone")
        if not self.atomic:
            db.connection().on_commit(self._commit)

    def _commit(self) -> None:
        self.committed = True

    def seal(self) -> None:
        if not self.marked:  # The handler may have seen the signal and returned early.
            self.signal.raise_if_aborted()
        self._encode_result()
        self.mark_done()

    def _encode_result(self) -> None:
        if self.result is None:
            return
        try:
            self.result_json = payloads.encode(self.result, "the result")
        except Exception as error:
            why = str(error) if isinstance(error, InvalidPayload) else type(error).__name__
            observers.log(logging.WARNING, self.context(), f"is done, with no result kept: {why}")
        self.result = None

    def on_timeout(self, error: TimeoutError) -> None:
        if not self.committed:
            self.timeout_failure = observers.failure(error)
            self._owner.timed_out(self)
        self._owner.told.failed(self.context(), error)

    def on_end(self) -> None:
        self._encode_result()
        self.verdict = self.verdict or self._judge()
        self.error = None  # Its traceback holds the handler's locals.
        self._owner.ended(self)

    def abandon(self) -> Verdict:
        """The verdict on an attempt that is aborted, whatever its handler does from here on."""
        if self.timeout_failure:
            return self._retry(self.timeout_failure, None)
        return HANDED_BACK if self.signal.reason in ("shutdown", "timeout") else REVOKED

    def revoked_itself(self) -> Verdict:
        error = LeaseLost(
            "the handler cancelled, moved or replaced its own job, so its transaction was rolled "
            "back; raise Snooze to run again, or enqueue under another key"
        )
        observers.log(logging.ERROR, self.context(), "failed", error)
        return self._retry(observers.failure(error), None)

    def _judge(self) -> Verdict:
        error = self.error
        if self.committed:
            if error is not None and not self.signal.aborted:
                self._owner.told.failed(self.context(), error, " after it was marked done")
            return DONE
        if self.signal.reason is not None:
            observers.log(logging.INFO, self.context(), f"was aborted: {self.signal.reason}")
            return self.abandon()
        if error is not None:
            return self._failed(error)
        if self.marked:
            # If the marker did commit, the row says so and this verdict is not applied.
            lost = TransactionManagementError("the transaction of mark_done() was rolled back")
            return self._retry(observers.failure(lost), None)
        return DONE

    def _failed(self, error: BaseException) -> Verdict:
        try:
            after = getattr(error, "after", None) if isinstance(error, Retry | Snooze) else None
            delay = None if after is None else values.span(after, "after")
        except ValueError as unusable:
            error, delay = unusable, None
        if isinstance(error, Snooze):
            return Verdict("snoozed", delay=delay or timedelta())
        failure = observers.failure(error)
        if self.gives_up(error):
            verdict = Verdict("dead", "gave-up", failure=failure)
        else:
            verdict = self._retry(failure, delay)
        if verdict.kind == "dead":
            self._owner.told.failed(self.context(), error, f", and is dead: {verdict.reason}")
        elif isinstance(error, Retry):
            observers.log(logging.INFO, self.context(), "asked to be retried")
        else:
            sequel = f", and is retried in {verdict.delay.total_seconds():.1f} s"
            self._owner.told.failed(self.context(), error, sequel)
        return verdict

    def gives_up(self, error: BaseException) -> bool:
        expected = isinstance(error, (Retry, *self.spec.retry_on))
        # A connection that breaks under our own transaction or marker is not the handler's verdict.
        expected |= (self.atomic or self.marked) and isinstance(error, _CONNECTION_ERRORS)
        return not self._unfit and (isinstance(error, GiveUp) or not expected)

    def _retry(self, failure: Failure, delay: timedelta | None) -> Verdict:
        attempt = self.claim.attempts + 1
        if attempt >= self.allowed:
            reason = "invalid-payload" if self._unfit else "attempts-exhausted"
            return Verdict("dead", reason, failure=failure)
        return Verdict("retry", "", self._backoff(attempt) if delay is None else delay, failure)

    def _backoff(self, attempt: int) -> timedelta:
        try:
            return values.span(self.spec.backoff(attempt), "the result of backoff")
        except Exception as error:
            observers.log(logging.ERROR, self.context(), "has a backoff that failed", error)
            return timedelta(seconds=Exponential()(attempt))
