from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from ... import clock as clocks
from ...declare.schedulespec import ScheduleSpec
from ...exceptions import LeaseLost
from ...execution.base import Execution
from ...execution.context import AbortSignal, Context, ScheduleContext
from ...execution.outcome import failure_of
from ...store import db
from ...store.schedules import runs
from .held_lease import HeldLease


class Standing(NamedTuple):
    """A run's outcome so far, in the form in which its `Run` row stores it."""

    outcome: str = "running"
    error: str = ""
    finished_at: datetime | None = None


class ScheduleExecution(Execution):
    """One run of a once-per-replica schedule. It has no lease, so no replica can take it over."""

    #: How the run ended, or None while it is still going.
    final: Standing | None = None
    #: The monotonic time from which the run has waited for a slot.
    queued_at = 0.0

    def __init__(
        self,
        spec: ScheduleSpec,
        scheduled_for: datetime,
        started_at: datetime,
        report_interruption: Callable[[Any], object],
    ) -> None:
        assert spec.handler is not None
        self.name, self.spec, self.handler = spec.name, spec, spec.handler
        self.atomic, self.timeout = spec.atomic, spec.timeout
        self.signal, self.report_interruption = AbortSignal(), report_interruption
        self.started_at = started_at
        self._ctx = ScheduleContext(
            spec.name, spec.timing.local(scheduled_for), self.signal, self.fence
        )
        self._clock = clocks.current()
        self._elapsed_at_start = clocks.elapsed(self._clock)

    def context(self) -> Context:
        return self._ctx

    def call(self, ctx: Context) -> Any:
        function = self.spec.bind() if self.spec.bind else self.handler.function
        return function(ctx) if self.handler.takes_context else function()

    def fence(self) -> None:
        db.require_transaction("fence()")

    def guard_commit(self) -> None:
        self.signal.raise_if_aborted()

    def standing(self) -> Standing:
        if self.final:
            return self.final
        if isinstance(self.interruption, LeaseLost):
            return Standing("lost", str(self.interruption))
        if self.interruption:
            return Standing("timed-out", failure_of(self.interruption).traceback)
        return Standing()

    def last_standing(self) -> Standing:
        """Return how the run is to be recorded, now that its handler has ended or is abandoned."""
        if self.interruption:
            outcome, error, _ = self.standing()
        elif self.signal.reason == "shutdown":
            outcome, error = "lost", "it was aborted at shutdown"
        elif self.error is not None:
            outcome, error = "failed", failure_of(self.error).traceback
        else:
            outcome, error = "done", ""
        # Compute the end as start plus duration, since the row may be written much later.
        took = clocks.elapsed(self._clock) - self._elapsed_at_start
        return Standing(outcome, error, self.started_at + timedelta(seconds=took))


class ClusterExecution(ScheduleExecution):
    """One run of a once-per-cluster schedule, under a lease.

    `fence()` checks that its `Run` row, whose id is never reused, has not been ended by others.
    """

    id: UUID
    lease: HeldLease
    lost = False

    def lose_lease(self, why: str) -> None:
        """Interrupt the handler because the lease is lost, unless the handler has ended."""
        if self.ended is None and self.final is None:
            self.lost = True
            self.interrupt("lease-lost", LeaseLost(f"the lease of {self.name} was lost: {why}"))

    def fence(self, *, done: bool = False) -> None:
        db.require_transaction("fence()")
        if not self.lease.is_trusted() or not runs.fence(self.id, self.lease.seconds, done=done):
            self.lease.lose("the run was superseded")
            raise LeaseLost(f"the run of {self.name} has been superseded")

    def guard_commit(self) -> None:
        super().guard_commit()
        self.fence(done=True)
