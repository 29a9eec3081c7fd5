"""Tracks once-per-cluster runs on this replica, until each is recorded and its lease released."""

import math
import threading
from collections.abc import Collection
from datetime import timedelta

from ... import clock, conf
from ...execution.context import abort
from ...models.schedules import Cause
from ...store import db, faults
from ...store.jobs.lifecycle import NEVER
from ...store.schedules import runs
from ...store.schedules.leases import LeaseStore
from ..meter import Meter
from .executions import ClusterExecution
from .firing import release
from .lapses import Lapses


class ActiveRuns:
    """The once-per-cluster runs in progress on this replica.

    The scheduler's thread adds and records them. The heartbeat's thread only calls `renew`.
    """

    def __init__(self, leases: LeaseStore, lapses: Lapses) -> None:
        self._leases, self._lapses = leases, lapses
        self._runs: dict[str, ClusterExecution] = {}
        #: The outcome last written to each run's row, by schedule name, so it is not written twice.
        self._written: dict[str, str] = {}
        #: Maps each schedule whose lease we lost to the time until which we must not fire it.
        self._suspended: dict[str, float] = {}
        #: This lock keeps the heartbeat from renewing a lease that has just been released.
        self._releasing = threading.Lock()

    @property
    def names(self) -> Collection[str]:
        return self._runs.keys()

    def ended(self) -> set[str]:
        """Return the schedules whose runs have ended, and are yet to be recorded."""
        return {name for name, run in self._runs.items() if run.final is not None}

    def add(self, run: ClusterExecution) -> None:
        self._runs[run.name], self._written[run.name] = run, "running"

    def suspended(self) -> set[str]:
        """Return the schedules that this replica must not fire, since it has lost their leases."""
        now = clock.elapsed()
        self._suspended = {name: end for name, end in self._suspended.items() if end > now}
        return {*self._suspended, *(name for name, run in self._runs.items() if run.lost)}

    def record(self, replica: str, meter: Meter) -> bool:
        """Store the runs that ended or were interrupted. Returns False if a row was locked."""
        locked: list[ClusterExecution] = []

        def record_each(some: Collection[ClusterExecution]) -> None:
            locked.extend(run for run in some if not self._record(run, replica, meter))

        for _, error in faults.isolate(list(self._runs.values()), record_each):
            # By now `isolate` has tried every run, so raising keeps no other run from being stored.
            raise error
        return not locked

    def _record(self, run: ClusterExecution, replica: str, meter: Meter) -> bool:
        outcome, error, finished_at = run.standing()
        if run.name not in self._runs or (not finished_at and outcome == self._written[run.name]):
            return True
        if finished_at:
            run.lease.stop_watching()
        pause, rest = conf.settings().resume_after, None
        if finished_at and run.lost:
            rest = NEVER if pause is None else db.now() + timedelta(seconds=pause)
        if not runs.report(
            run.id, outcome, error, finished_at, atomic=run.atomic, rests_until=rest
        ):
            return False
        self._written[run.name] = outcome
        if finished_at:
            if rest:
                meter.count("leases_lost", run.name)
                period = Cause("resting", run.started_at, rest, replica, run.id)
                self._lapses.rests[run.name] = period
                self._suspended[run.name] = math.inf if pause is None else clock.elapsed() + pause
            with self._releasing:
                del self._runs[run.name], self._written[run.name]
            release(self._leases, run.name, replica)
        return True

    def close_unknown(self, replica: str) -> None:
        """Mark as lost the runs that the database assigns to us but that are not running here."""
        known = [run.id for run in self._runs.values()]
        if (unknown := runs.active().filter(replica=replica).exclude(pk__in=known)).exists():
            why = "the connection failed as it was starting, or the database has lost its end"
            with db.write():
                runs.lose(unknown, db.now(), why)

    def abandon(self) -> None:
        """End the runs left at shutdown. Once that is stored, their `ctx.fence()` calls raise."""
        for run in self._runs.values():
            if run.final is None:
                if run.ended is None:
                    abort(run.signal, "shutdown")
                run.final = run.last_standing()

    def renew(self) -> float:
        """Renew leases, and abort runs ended by others. Returns the seconds until the next call."""
        delays, failure = [math.inf], None
        for run in list(self._runs.values()):
            try:
                with self._releasing:
                    if self._runs.get(run.name) is run and run.final is None:
                        delays.append(run.lease.renew_if_due())
            except Exception as error:
                failure = error  # The other runs still get their leases renewed.
        if failure:
            raise failure
        if running := {run.id: run for run in list(self._runs.values()) if run.ended is None}:
            for id, why in runs.superseded(running).items():
                running[id].lease.lose(why)
        return min(delays)
