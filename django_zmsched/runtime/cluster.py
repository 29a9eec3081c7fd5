"""A scheduler's part in the cluster: which definitions hold, what is due, and the runs' ends."""

import logging
import math
import threading
import time
from collections.abc import Callable
from datetime import datetime

from .. import clock as clocks
from .. import conf
from ..registry import Registry
from ..schedulespec import CLUSTER, ScheduleSpec
from ..store import db, definitions, runs, schedules
from ..store.leases import LeaseStore
from .firing import Firing, release
from .heartbeat import Heartbeat
from .observers import Skipped
from .schedule_run import ClusterRun

logger = logging.getLogger("django_zmsched")


class Cluster:
    def __init__(
        self,
        registry: Registry,
        leases: LeaseStore,
        heartbeat: Callable[[], Heartbeat],
        make: Callable[[ScheduleSpec, datetime, datetime], ClusterRun],
        launch: Callable[[ClusterRun], None],
        skip: Callable[[Skipped], None],
    ) -> None:
        self.specs = {name: s for name, s in registry.schedules.items() if s.runs == CLUSTER}
        #: From its firing until its end is written and its lease released.
        self.runs: dict[str, ClusterRun] = {}
        self._registry, self._leases, self._heartbeat = registry, leases, heartbeat
        self._make, self._launch, self._skip = make, launch, skip
        self._fingerprints = {spec.fingerprint for spec in self.specs.values()}
        #: An injected clock may be advanced before the first look at the database.
        self._first_seen = db.injected_now()
        #: Fingerprints of due rows that other code defines.
        self._foreign: set[str] = set()
        #: Until when each schedule whose lease was lost is left to the other replicas.
        self._disabled: dict[str, float] = {}
        #: The next instant of each cron, by which we learn that another replica was quicker.
        self._expected: dict[str, datetime] = {}
        self._refused: dict[str, datetime] = {}
        self._synced_among: frozenset[str] | None = None
        self._next_sync = -math.inf
        #: Keeps a renewal from following the release.
        self._releasing = threading.Lock()

    def sync_if_due(self) -> None:
        heartbeat, elapsed = self._heartbeat(), clocks.elapsed(clocks.current())
        if heartbeat.peers == self._synced_among and elapsed < self._next_sync:
            return
        peers, specs = heartbeat.peers, list(self.specs.values())
        in_force = definitions.sync(specs, self._first_seen) if specs else {}
        self._expected = {
            name: min(next_at, self._expected.get(name, next_at))
            for name, next_at in in_force.items()
            if self.specs[name].definition.cron and self.specs[name].definition.enabled
        }
        # While another definition holds, ours must take over soon after its replica has gone.
        settled = len(in_force) == len(specs)
        self._next_sync = elapsed + (heartbeat.lease if settled else conf.settings().poll_interval)
        self._synced_among, self._first_seen = peers, None
        self._foreign.clear()
        # A firing whose commit we never heard of left a run that nobody runs.
        known = [run.id for run in self.runs.values()]
        if (unknown := runs.active().filter(replica=heartbeat.name).exclude(pk__in=known)).exists():
            with db.write():
                runs.lose(unknown, "the connection failed as it was starting", db.now())

    def next_look(self, after: datetime | None = None) -> tuple[datetime, datetime | None]:
        return schedules.next_look(self._ignored(), after)

    def _ignored(self) -> set[str]:
        elapsed = clocks.elapsed(clocks.current())
        self._disabled = {name: end for name, end in self._disabled.items() if end > elapsed}
        lost = [name for name, run in self.runs.items() if run.lost]
        return self._foreign | {self.specs[name].fingerprint for name in [*self._disabled, *lost]}

    def fire(self, by: datetime) -> bool:
        """Fire a batch of what is due. Returns whether there is reason to look again at once."""
        due = schedules.due(by, self._ignored())
        foreign = {each.fingerprint for each in due} - self._fingerprints - {""}
        self._foreign |= foreign
        if any(each.fingerprint in foreign and each.name in self.specs for each in due):
            self._next_sync = min(self._next_sync, clocks.elapsed(clocks.current()) + 1)
        due = [each for each in due if each.fingerprint not in foreign]
        heartbeat, advanced = self._heartbeat(), bool(foreign)
        firing = Firing(self._registry, self._leases, heartbeat.name, heartbeat.lease)
        # Those that cannot move, for a lease or a run, must not hide the ones behind them.
        while due and not advanced:
            asked_at, sync_at, self._next_sync = time.monotonic(), self._next_sync, -math.inf
            fired = firing.fire(due, by, set(self.runs), heartbeat.wary)
            self._next_sync = sync_at
            for record in fired.starts:
                assert record.started_at is not None
                run = self._make(self.specs[record.name], record.scheduled_for, record.started_at)
                run.hold(record.id, self._leases, heartbeat.name, heartbeat.lease, asked_at)
                self.runs[run.name] = run
                self._launch(run)
            for skipped in fired.skipped:
                self._report(skipped, fired.store_errors.get(skipped.name))
            self._expected |= {n: at for n, at in fired.cursors.items() if n in self._expected}
            advanced = fired.advanced
            due = [each for each in due if fired.cursors and each.name not in fired.cursors]
        return advanced

    def _report(self, skipped: Skipped, error: Exception | None = None) -> None:
        if skipped.reason == "lease-not-held":
            if self._refused.get(skipped.name) == skipped.scheduled_for:
                return
            self._refused[skipped.name] = skipped.scheduled_for
            if error:
                logger.error("The lease store failed for %s", skipped.name, exc_info=error)
        self._skip(skipped)

    def report_races_lost(self, now: datetime) -> None:
        for name, expected in self._expected.items():
            if expected > now or name in self.runs:
                continue
            timing = self.specs[name].timing
            passed = timing.skip("lease-not-held", expected, now)
            self._expected[name] = passed.next_at
            if name not in self._disabled:
                for skip in passed.skips:
                    self._report(Skipped(name, timing.local(skip.last), skip.reason))

    def settle(self) -> bool:
        """Write timeouts and ends. Returns whether all of them could be written."""
        written = True
        for run in list(self.runs.values()):
            # In this order: a run that has finished has its outcome.
            finished_at, outcome = run.finished_at, run.outcome
            if finished_at is None and outcome == run.reported:
                continue
            if not runs.report(run.id, outcome, run.detail, finished_at):
                written = False
            elif finished_at is None:
                run.reported = outcome
            else:
                self._release(run)
        return written

    def _release(self, run: ClusterRun) -> None:
        if run.lost:
            pause = conf.settings().resume_after
            elapsed = clocks.elapsed(clocks.current())
            self._disabled[run.name] = math.inf if pause is None else elapsed + pause
        with self._releasing:
            del self.runs[run.name]
        release(self._leases, run.name, self._heartbeat().name)

    def abandon(self) -> None:
        """At shutdown: end the runs that are left, whose fences then fail."""
        for run in self.runs.values():
            if run.finished_at is None:
                run.abandon()
                run.let_go()
                run.finished_at = db.now()
        self.settle()
        self._synced_among = None

    def upkeep(self) -> float:
        delays, failure = [math.inf], None
        for run in list(self.runs.values()):
            try:
                with self._releasing:
                    if self.runs.get(run.name) is run and run.finished_at is None:
                        delays.append(run.renew_if_due())
            except Exception as error:
                failure = error  # The others still get their turn.
        if failure:
            raise failure
        if running := {run.id: run for run in list(self.runs.values()) if run.ended is None}:
            for id in runs.superseded(running):
                running[id].lose("the run was superseded")
        return min(delays)
