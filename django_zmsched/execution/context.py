"""The `ctx` object that the handler of a job or a schedule receives, and its abort signal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from threading import Event
from typing import TYPE_CHECKING, Any, cast
from uuid import UUID, uuid5

from .. import clock, payloads
from ..common import current, values
from ..exceptions import Aborted, InvalidPayload, LeaseLost
from .workflows.api import WorkflowCalls

if TYPE_CHECKING:
    from ..models import Batch
    from .jobs import JobExecution

MAX_DETAIL = 64 * 1024


class AbortSignal:
    """Tells a handler to stop. `reason` is timeout, lease-lost, shutdown or cancelled."""

    # These defaults are on the class, since each job makes a signal and few ever touch it.
    reason: str | None = None
    _listeners: tuple[Callable[[], object], ...] = ()

    @property
    def aborted(self) -> bool:
        return self.reason is not None

    def wait(self, seconds: values.Duration) -> bool:
        """Sleep for `seconds`, or until an abort. Returns whether there was an abort."""
        time, span = clock.current(), values.span(seconds, "seconds")
        woken: Event = self.__dict__.setdefault("_woken", Event())
        if not self.aborted:
            clock.sleep(time, clock.elapsed(time), span.total_seconds(), woken)
        return self.aborted

    def raise_if_aborted(self) -> None:
        if self.reason is not None:
            raise LeaseLost() if self.reason == "lease-lost" else Aborted(self.reason)


def abort(signal: AbortSignal, reason: str) -> None:
    # setdefault is atomic, so if two threads abort at once, the first reason is kept.
    signal.__dict__.setdefault("reason", reason)
    try:
        # Call the listeners before waking a handler that is in `wait()`. An isolated job's listener
        # interrupts the handler, and would otherwise do so after it had begun to clean up.
        for listener in signal._listeners:
            listener()
    finally:
        if woken := signal.__dict__.get("_woken"):
            woken.set()


def on_abort(signal: AbortSignal, listener: Callable[[], object] | None) -> None:
    """Have `listener` called at an abort, to stop the handler. None removes all listeners."""
    signal._listeners = (listener, *signal._listeners) if listener else ()


@dataclass(frozen=True)
class ScheduleContext:
    name: str
    scheduled_for: datetime
    signal: AbortSignal
    _fence: Callable[[], None] = field(repr=False)

    @property
    def correlation_id(self) -> str:
        return firing_id(self.name, self.scheduled_for)

    def fence(self) -> None:
        """Raise `LeaseLost` if another replica has taken over this run.

        Otherwise, no replica can take it over until the current transaction ends.
        """
        self._fence()


def firing_id(name: str, scheduled_for: datetime) -> str:
    return f"{name[-160:]}@{scheduled_for.isoformat(timespec='seconds')}"


class JobContext(WorkflowCalls):
    __slots__ = ("_metadata",)

    def __init__(self, execution: JobExecution) -> None:
        self._execution = execution
        self._metadata: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<JobContext {self.name} {self.job_id} attempt {self.attempt}>"

    @property
    def job_id(self) -> UUID:
        return UUID(self._execution.claim.id)

    @property
    def name(self) -> str:
        return self._execution.name

    @property
    def attempt(self) -> int:
        return self._execution.claim.attempts + 1

    @property
    def last_attempt(self) -> bool:
        return self._execution.is_last_attempt

    @property
    def payload(self) -> dict[str, Any]:
        """A copy of the arguments by name, as the handler gets them."""
        return self._execution.arguments()

    @property
    def enqueued_at(self) -> datetime:
        return self._execution.claim.enqueued_at

    @property
    def due_at(self) -> datetime:
        return self._execution.claim.due_at

    @property
    def scheduled_for(self) -> datetime | None:
        """The time for which a schedule fired this job, in the schedule's time zone, or None."""
        return self._execution.options.scheduled_for

    @property
    def dedupe_key(self) -> str | None:
        return self._execution.claim.dedupe_key

    @property
    def idempotency_key(self) -> str:
        if self._execution.items:
            self._execution.refuse_in_bulk("one idempotency key", "use those of ctx.items")
        own = uuid5(self.job_id, str(self._execution.options.revision))
        step = (workflow := self._execution.workflow) and workflow.present_step()
        return str(uuid5(own, f"{step.use}:{step.name}") if step else own)

    @property
    def correlation_id(self) -> str:
        """The correlation id that the job was enqueued with, or else the job's own id.

        Any job that this handler enqueues inherits it.
        """
        return self._execution.claim.correlation_id or self._execution.claim.id

    @property
    def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = dict(payloads.decode(self._execution.metadata_json or "{}"))
        return self._metadata

    @property
    def signal(self) -> AbortSignal:
        return self._execution.signal

    @property
    def batch(self) -> Batch | None:
        """If this job is the callback of a batch of jobs, that batch. Otherwise None."""
        return self._execution.batch()

    @property
    def items(self) -> list[JobContext]:
        """In a bulk job, a context for each item, in the order of the handler's list."""
        return [each.context() for each in self._execution.in_call]

    def mark_done(self) -> None:
        """Mark the job done inside the current transaction.

        The job's completion then commits or rolls back together with that transaction's other
        writes.
        """
        self._execution.refuse_in_bulk("mark_done()", "give it atomic=True")
        self._execution.mark_done()

    def progress(
        self,
        done: float | Mapping[str, Any] | None = None,
        total: float | None = None,
        detail: Mapping[str, Any] | None = None,
    ) -> None:
        self._execution.refuse_in_bulk("progress", "its items show how far it has got")
        if isinstance(done, Mapping):  # `progress({...})` sets the detail, like Celery's `meta`.
            return self.progress(None, total, {**done, **(detail or {})})
        if done is None:
            done, earlier_total = self._execution.progress or (0, None)
            total = earlier_total if total is None else total
        for what, number in (("done", done), ("total", 0 if total is None else total)):
            if not isinstance(number, int | float) or not 0 <= number < 2**63:
                raise values.refuse(what, "a number that is not negative", number)
        if detail is not None:
            text = payloads.escaped(payloads.encode(values.mapping(detail, "detail"), "detail"))
            if len(text) > MAX_DETAIL:
                raise InvalidPayload("detail is over 64 KiB, and goes out with every heartbeat")
            self._execution.detail_json = text
        return self._execution.report_progress(done, total)


Context = JobContext | ScheduleContext


def execution_of(ctx: JobContext) -> JobExecution:
    return ctx._execution


def current_context() -> JobContext | ScheduleContext | None:
    """Return the context of the handler that this code runs under, if any."""
    return cast("Context | None", current.context.get())
