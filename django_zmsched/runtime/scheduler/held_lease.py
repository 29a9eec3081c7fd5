"""Renews a schedule's lease, and treats it as lost if a renewal does not succeed in time."""

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from ... import clock as clocks
from ...common.watchdog import Alarm
from ...store import db
from ...store.schedules.leases import DatabaseLeaseStore, LeaseStore


class HeldLease:
    def __init__(
        self,
        store: LeaseStore,
        key: str,
        holder: str,
        seconds: float,
        asked_at: float,
        on_loss: Callable[[str], object],
    ) -> None:
        """Start watching the lease. `asked_at` is the monotonic time just before we acquired it."""
        self._store, self._key, self._holder, self.seconds = store, key, holder, seconds
        self._on_loss, self._clock = on_loss, clocks.current()
        #: When the lease was last renewed, both by the scheduler's clock and in real time. We keep
        #: both because a test may stop the scheduler's clock.
        self._renewed_at = clocks.elapsed(self._clock), asked_at
        #: A flag that is acquired once and never released, so only one thread reports the loss.
        self._lost = threading.Lock()
        self._deadline: Alarm | None = None
        # With leases in SQLite, no deadline is needed. It has one writer at a time, so whatever
        # blocks our renewal also keeps other replicas from taking the lease.
        if not (isinstance(store, DatabaseLeaseStore) and db.vendor().has_one_writer):
            self._deadline = Alarm(seconds, lambda: self.lose("it could not be renewed in time"))
            self._deadline.restart(spent=time.monotonic() - asked_at)

    def is_trusted(self) -> bool:
        if self._deadline:
            self._deadline.ring_if_due()
        return not self._lost.locked()

    def lose(self, why: str) -> None:
        if self._lost.acquire(blocking=False):
            self._on_loss(why)

    def renew_if_due(self) -> float:
        """Renew the lease once a third of it has passed. Returns the delay until the next time."""
        asked_at = clocks.elapsed(self._clock), time.monotonic()
        age = max(now - then for now, then in zip(asked_at, self._renewed_at, strict=True))
        if age < self.seconds / 3:
            return self.seconds / 3 - age
        if not self.is_trusted():
            return math.inf
        try:
            renewed = self._store.renew(self._key, self._holder, timedelta(seconds=self.seconds))
        except BaseException as error:
            if age >= self.seconds:
                self.lose(f"renewing it kept failing ({type(error).__name__})")
            raise
        if not renewed:
            self.lose("its renewal was refused")
        elif self._deadline:
            self._deadline.restart(spent=time.monotonic() - asked_at[1])
        self._renewed_at = asked_at
        return self.seconds / 3

    def stop_watching(self) -> None:
        if self._deadline:
            self._deadline.cancel()
