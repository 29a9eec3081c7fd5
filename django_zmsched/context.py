"""What a handler can see of its run."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from uuid import UUID, uuid5

from . import clock, payloads, values
from .exceptions import Aborted, LeaseLost

if TYPE_CHECKING:
    from .models import Batch


class AbortSignal:
    """Tells a handler to stop: `timeout`, `lease-lost`, `shutdown` or `cancelled`."""

    # Class-level defaults: most runs never touch their signal, and one is made for each job.
    reason: str | None = None
    _listeners: tuple[Callable[[], object], ...] = ()

    @property
    def aborted(self) -> bool:
        return self.reason is not None

    def wait(self, seconds: values.Duration) -> bool:
        """Sleep, but no longer than until an abort. Returns whether there was one."""
        time, span = clock.current(), values.span(seconds, "seconds")
        woken: Event = self.__dict__.setdefault("_woken", Event())
        if not self.aborted:
            clock.sleep(time, clock.elapsed(time), span.total_seconds(), woken)
        return self.aborted

    def raise_if_aborted(self) -> None:
        if self.reason is not None:
            raise LeaseLost() if self.reason == "lease-lost" else Aborted(self.reason)

    def _abort(self, reason: str) -> None:
        # setdefault is atomic, so of two racing reasons the first stands.
        self.__dict__.setdefault("reason", reason)
        if woken := self.__dict__.get("_woken"):
            woken.set()
        for listener in self._listeners:
            listener()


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
        """Raise `LeaseLost` if this run is superseded, or else keep it current until the commit."""
        self._fence()


def firing_id(name: str, scheduled_for: datetime) -> str:
    return f"{name[-160:]}@{scheduled_for.isoformat(timespec='seconds')}"


class Claim(NamedTuple):
    """The columns of a claimed job, as a plain tuple: a model instance costs more than a no-op."""

    id: str
    token: int
    name: str
    queue: str
    payload_json: str
    attempts: int
    crashes: int
    enqueued_at: datetime
    due_at: datetime
    started_at: datetime | None
    expires_at: datetime | None
    dedupe_key: str | None
    correlation_id: str | None
    metadata_json: str | None
    options_json: str | None
    limit_key: str | None


class Owner(Protocol):
    """The part of the runtime that a `JobContext` speaks to."""

    name: str
    claim: Claim
    options: dict[str, Any]
    signal: AbortSignal
    progress: tuple[float, float | None] | None

    def mark_done(self) -> None: ...
    def batch(self) -> Batch | None: ...


class JobContext:
    __slots__ = ("_metadata", "_owner")

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._metadata: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<JobContext {self.name} {self.job_id} attempt {self.attempt}>"

    @property
    def job_id(self) -> UUID:
        return UUID(self._owner.claim.id)

    @property
    def name(self) -> str:
        return self._owner.name

    @property
    def attempt(self) -> int:
        return self._owner.claim.attempts + 1

    @property
    def enqueued_at(self) -> datetime:
        return self._owner.claim.enqueued_at

    @property
    def due_at(self) -> datetime:
        return self._owner.claim.due_at

    @property
    def scheduled_for(self) -> datetime | None:
        """The instant of the schedule that enqueued this job, in that schedule's zone."""
        return self._owner.options.get("scheduled_for")

    @property
    def dedupe_key(self) -> str | None:
        return self._owner.claim.dedupe_key

    @property
    def idempotency_key(self) -> str:
        return str(uuid5(self.job_id, str(self._owner.options.get("revision", 0))))

    @property
    def correlation_id(self) -> str:
        """The one it was enqueued with, or else its own id, which the jobs it enqueues inherit."""
        return self._owner.claim.correlation_id or self._owner.claim.id

    @property
    def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = dict(payloads.decode(self._owner.claim.metadata_json or "{}"))
        return self._metadata

    @property
    def signal(self) -> AbortSignal:
        return self._owner.signal

    @property
    def batch(self) -> Batch | None:
        """In a batch's callback, that batch."""
        return self._owner.batch()

    def mark_done(self) -> None:
        """Finish the job in the current transaction: it commits or rolls back with the effect."""
        self._owner.mark_done()

    def progress(self, done: float, total: float | None = None) -> None:
        for what, number in (("done", done), ("total", 0 if total is None else total)):
            if not isinstance(number, int | float) or not 0 <= number < 2**63:
                raise values.refuse(what, "a number that is not negative", number)
        self._owner.progress = (done, total)


Context = JobContext | ScheduleContext
active: ContextVar[Context | None] = ContextVar("zmsched_context", default=None)
#: The correlation id that `contrib.correlation.correlate()` has set.
correlation: ContextVar[str | None] = ContextVar("zmsched_correlation", default=None)


def correlation_id() -> str | None:
    ctx = active.get()
    return correlation.get() or (ctx.correlation_id if ctx else None)


def current_context() -> JobContext | ScheduleContext | None:
    """The context of the handler that this code runs under, if any."""
    return active.get()
