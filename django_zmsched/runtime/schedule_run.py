"""One run of a schedule's handler, and the lease that it holds."""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from .. import clock as clocks
from ..context import AbortSignal, Context, ScheduleContext
from ..exceptions import LeaseLost
from ..schedulespec import ScheduleSpec
from ..store import db, runs
from ..store.leases import DatabaseLeaseStore, LeaseStore
from . import executor, observers
from .executor import Execution
from .meter import Meter
from .observers import Observers
from .watchdog import Alarm


class ScheduleRun(Execution):
    """A per-replica run. It is its own `slots.Source`, of one execution."""

    def __init__(
        self,
        spec: ScheduleSpec,
        scheduled_for: datetime,
        started_at: datetime,
        told: Observers,
        meter: Meter,
        changed: Callable[[], object],
    ) -> None:
        assert spec.handler is not None
        self.name, self.spec, self.handler = spec.name, spec, spec.handler
        self.atomic, self.timeout = spec.atomic, spec.timeout
        self.signal = AbortSignal()
        self.started_at = started_at
        self.finished_at: datetime | None = None
        self.outcome, self.detail = "running", ""
        self._ctx = ScheduleContext(
            spec.name, spec.timing.local(scheduled_for), self.signal, self.fence
        )
        self._told, self._meter, self._changed = told, meter, changed
        self._clock = clocks.current()
        self._elapsed_at_start = clocks.elapsed(self._clock)
        self._taken = False

    def take(self, wait: bool) -> Execution | None:
        taken, self._taken = self._taken, True
        return None if taken else self

    def context(self) -> Context:
        return self._ctx

    def call(self, ctx: Context) -> Any:
        function = self.spec.bind() if self.spec.bind else self.handler.function
        return function(ctx) if self.handler.takes_context else function()

    def fence(self) -> None:
        db.require_transaction("fence()")  # Nothing can supersede a per-replica run.

    def seal(self) -> None:
        self.signal.raise_if_aborted()

    def on_timeout(self, error: TimeoutError) -> None:
        self._fail("timed-out", error)
        self._changed()

    def on_end(self) -> None:
        if self.outcome != "running":
            pass  # Its timeout, or the loss of its lease, has been reported.
        elif self.signal.reason == "shutdown":
            self.abandon()
        elif self.error is not None:
            self._fail("failed", self.error)
        else:
            self.outcome = "done"
            observers.log(logging.DEBUG, self._ctx, "is done")
        self._meter.count("runs", self.name, self.outcome)
        # Measured, since the database may be told much later.
        took = clocks.elapsed(self._clock) - self._elapsed_at_start
        self.finished_at = self.started_at + timedelta(seconds=took)
        self._changed()

    def abandon(self) -> None:
        if self.outcome == "running":
            self.outcome, self.detail = "lost", "it was aborted at shutdown"
            observers.log(logging.WARNING, self._ctx, "was aborted at shutdown")

    def _fail(self, outcome: str, error: BaseException) -> None:
        self.outcome, self.detail = outcome, observers.failure(error).traceback
        self._told.failed(self._ctx, error)


class ClusterRun(ScheduleRun):
    """A run under a lease. Its holder trusts the lease only until its own monotonic deadline."""

    id: UUID
    lost = False
    #: The outcome that its row has been given.
    reported = "running"
    _deadline: Alarm | None = None

    def hold(self, id: UUID, leases: LeaseStore, holder: str, lease: float, since: float) -> None:
        """`since` is a monotonic time from before the lease was asked for."""
        self.id, self._leases, self._holder, self._lease = id, leases, holder, lease
        self._renewed = self._elapsed_at_start, since
        # While one SQLite writer keeps us from renewing, it keeps the others from taking over too.
        if not (isinstance(leases, DatabaseLeaseStore) and db.connection().vendor == "sqlite"):
            self._deadline = Alarm(lease, lambda: self.lose("it could not be renewed in time"))
            self._deadline.restart(spent=time.monotonic() - since)

    def renew_if_due(self) -> float:
        """Returns how long until the next renewal."""
        asked = clocks.elapsed(self._clock), time.monotonic()
        age = max(now - then for now, then in zip(asked, self._renewed, strict=True))
        if age < self._lease / 3:
            return self._lease / 3 - age
        if self._deadline:
            self._deadline.ring_if_due()
        if self.lost:
            return self._lease
        try:
            renewed = self._leases.renew(self.name, self._holder, timedelta(seconds=self._lease))
        except Exception as error:
            if age >= self._lease:
                self.lose(f"renewing it kept failing ({type(error).__name__})")
            raise
        if not renewed:
            self.lose("its renewal was refused")
        elif self._deadline:
            self._deadline.restart(spent=time.monotonic() - asked[1])
        self._renewed = asked
        return self._lease / 3

    def lose(self, why: str) -> None:
        # setdefault is atomic: the watchdog, the heartbeat and a fence may all find out at once.
        mine = object()
        if self.ended is not None or vars(self).setdefault("_loser", mine) is not mine:
            return
        self.lost = True
        error = LeaseLost(f"the lease of {self.name} was lost: {why}")
        self._meter.count("leases_lost", self.name)
        if not self.signal.aborted:
            self.outcome, self.detail = "lost", str(error)
            self._reporter = executor.aside(self._told.failed, self._ctx, error)
        self.signal._abort("lease-lost")

    def fence(self, *, done: bool = False) -> None:
        db.require_transaction("fence()")
        if self._deadline:
            self._deadline.ring_if_due()
        if self.lost or not runs.fence(self.id, self._lease, done=done):
            self.lose("the run was superseded")
            raise LeaseLost(f"the run of {self.name} has been superseded")

    def seal(self) -> None:
        super().seal()
        self.fence(done=True)

    def on_end(self) -> None:
        self.let_go()
        super().on_end()

    def let_go(self) -> None:
        if self._deadline:
            self._deadline.cancel()
