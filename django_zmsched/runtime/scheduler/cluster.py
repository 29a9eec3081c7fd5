"""Stores the code's once-per-cluster schedules in the database, and fires those that are due."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime

from ... import clock, conf
from ...common.health import Streak
from ...common.logs import logger
from ...declare.registry import Registry
from ...declare.schedulespec import CLUSTER
from ...execution.observers import Skipped
from ...models import Run
from ...models.schedules import STORED
from ...store import clock_steps, db, faults
from ...store.schedules import cursors, definitions, rewinding
from ...store.schedules.cursors import Due
from ...store.schedules.leases import LeaseStore
from ..heartbeat import Heartbeat
from . import firing
from .active import ActiveRuns
from .executions import ClusterExecution
from .firing import Fired, Firer
from .held_lease import HeldLease
from .lapses import Lapses
from .pool import RunPool


class ClusterSchedules:
    """Finds and fires due cluster schedules. Only the scheduler's thread and `tick()` use it."""

    def __init__(self, registry: Registry, leases: LeaseStore, pool: RunPool, lease: float) -> None:
        self.specs = {name: s for name, s in registry.schedules.items() if s.runs == CLUSTER}
        self.lapses = Lapses()
        self.active = ActiveRuns(leases, self.lapses)
        self.lease_store_streak = Streak(lease)
        self._registry, self._leases, self._pool = registry, leases, pool
        self._fingerprints = {spec.fingerprint for spec in self.specs.values()}
        #: A new schedule's first instant is the first one after this time. The time is read now,
        #: since a test may advance its clock before the schedules are first stored.
        self._first_seen = db.injected_now()
        #: Hashes of due schedules that another version of the code defined. We do not fire those.
        self._foreign: set[str] = set()
        #: The next instant of each cron or rule. If that instant passes without a run in this
        #: process, another replica has fired it.
        self._expected: dict[str, datetime] = {}
        #: For each schedule, the last instant that we reported as skipped with `lease-not-held`. It
        #: is kept so that we do not report the same instant twice.
        self._not_held: dict[str, datetime] = {}
        #: The live replicas when we last stored our schedules. If they change, we store them again.
        self.synced_among: frozenset[str] | None = None
        self._next_sync = self._step_seen = -math.inf

    def sync_if_due(self, heartbeat: Heartbeat) -> None:
        peers, elapsed = heartbeat.peers, clock.elapsed()
        step = clock_steps.seen_at
        if peers == self.synced_among and elapsed < self._next_sync and step == self._step_seen:
            return
        rewinding.revive()
        if step != self._step_seen or self.synced_among is None:
            rewinding.revive_waiting()
        self._step_seen = step
        specs = list(self.specs.values())
        in_force = definitions.sync(specs, self._first_seen) if specs else {}
        self._expected = {
            name: min(next_at, self._expected.get(name, next_at))
            for name, next_at in in_force.items()
            if not self.specs[name].definition.every and self.specs[name].definition.enabled
        }
        self.active.close_unknown(heartbeat.name)
        # If the database holds another code version's definition of one of our schedules, sync
        # again soon, so that ours takes over as soon as that version's replicas are gone.
        settled = len(in_force) == len(specs)
        self._next_sync = elapsed + (heartbeat.lease if settled else conf.settings().poll_interval)
        self.synced_among, self._first_seen = peers, None
        self._foreign.clear()

    def poll(self, heartbeat: Heartbeat) -> float:
        """Fire a batch of due schedules and start their runs. Returns the seconds to sleep."""
        pause = conf.settings().poll_interval
        try:
            now, look = cursors.next_look(self._ignored(), None)
            self.lapses.begin_look(now, heartbeat)
            is_due = look and look <= now
            progressed = is_due and self._fire(now, heartbeat)
        except Exception as error:
            self.lapses.note_failure(error)
            raise
        finally:
            self._pool.start_waiting()
        self.lapses.end_look(now)
        if progressed:
            # If all our threads are busy, pause, so that other replicas can fire the rest.
            return 0.1 if self._pool.full else 0
        self._report_fired_elsewhere(now)
        # A schedule was due but we did not fire it, so another replica is probably firing it. Check
        # again soon, in case that replica fails.
        if is_due:
            pause, (now, look) = min(pause, 0.25), cursors.next_look(self._ignored(), now)
        return min(pause, (look - now).total_seconds()) if look else pause

    def fire_all(self, by: datetime, heartbeat: Heartbeat) -> None:
        """Fire all that is due at the time `by`, and leave the runs waiting in the pool."""
        self.lapses.begin_look(by, heartbeat)
        while self._fire(by, heartbeat):
            pass
        self.lapses.end_look(by)
        self._report_fired_elsewhere(by)

    def _ignored(self) -> set[str]:
        return self._foreign | {self.specs[name].fingerprint for name in self.active.suspended()}

    def _fire(self, by: datetime, heartbeat: Heartbeat) -> bool:
        """Fire a batch of due schedules. Returns True on any progress, as more may be due."""
        due = cursors.due(by, self._ignored())
        foreign = {each.fingerprint for each in due} - self._fingerprints - {*STORED}
        self._foreign |= foreign
        if any(each.fingerprint in foreign and each.name in self.specs for each in due):
            self._next_sync = min(self._next_sync, clock.elapsed() + 1)
        due = [each for each in due if each.fingerprint not in foreign]
        advanced = bool(foreign)
        # If no schedule in a batch could be advanced, try the next batch, so that blocked schedules
        # do not hold up the others.
        while due and not advanced:
            seen: set[str] = set()
            for fired in self._fire_despite_bad_rows(due, by, heartbeat):
                self._follow_up(fired, heartbeat)
                seen |= fired.cursors.keys()
                advanced |= fired.advanced
            due = [each for each in due if seen and each.name not in seen]
        return advanced

    def _fire_despite_bad_rows(
        self, due: Sequence[Due], by: datetime, heartbeat: Heartbeat
    ) -> Iterator[Fired]:
        own_runs = set(self.active.names), self.active.ended()
        replica = heartbeat.name, heartbeat.lease, *own_runs, heartbeat.recovering
        firer = Firer(self._registry, self._leases, *replica, self.lapses)
        committed: list[Fired] = []

        def fire(some: Sequence[Due]) -> None:
            committed.append(firing.fire(firer, some, by))

        failure: Exception | None = None
        try:
            for schedule, error in faults.isolate(due, fire):
                if faults.is_bad_row(error):
                    why = faults.summary(error)
                    logger.error("Schedule %r is broken, and does not fire: %s", schedule.name, why)
                    cursors.set_aside(schedule, why)
                else:
                    failure = error
        except Exception as outage:
            # The commit may have succeeded despite the error, leaving runs that nobody starts. Make
            # `sync_if_due` run next, since it marks those as lost.
            self._next_sync, failure = -math.inf, outage
        yield from committed  # Even after a failure, start the runs that did commit.
        if failure:
            raise failure

    def _follow_up(self, fired: Fired, heartbeat: Heartbeat) -> None:
        for record in fired.starts:
            self._pool.add(self._execution_of(record, heartbeat, fired.asked_at))
        if fired.starts:
            self.lease_store_streak.ended()
        for error in fired.store_errors.values():
            self.lease_store_streak.failed(type(error).__name__)
        for skipped in fired.skipped:
            if self._is_news(skipped):
                if cause := fired.store_errors.get(skipped.name):
                    logger.error("The lease store failed for %s", skipped.name, exc_info=cause)
                self._pool.skip(skipped)
        self._expected |= {n: at for n, at in fired.cursors.items() if n in self._expected}

    def _execution_of(self, record: Run, heartbeat: Heartbeat, asked_at: float) -> ClusterExecution:
        assert record.started_at is not None
        spec, report = self.specs[record.name], self._pool.report_interruption
        run = ClusterExecution(spec, record.scheduled_for, record.started_at, report)
        run.id = record.id
        run.lease = HeldLease(
            self._leases, run.name, heartbeat.name, heartbeat.lease, asked_at, run.lose_lease
        )
        self.active.add(run)
        return run

    def _is_news(self, skipped: Skipped) -> bool:
        """Whether to report a skip. An instant that waits for its lease is reported only once."""
        if skipped.reason != "lease-not-held":
            return True
        known = self._not_held.get(skipped.name) == skipped.scheduled_for
        self._not_held[skipped.name] = skipped.scheduled_for
        return not known

    def _report_fired_elsewhere(self, now: datetime) -> None:
        """Report as skipped here each instant that has passed and that another replica fired."""
        suspended = self.active.suspended()
        for name, expected in self._expected.items():
            if expected > now or name in self.active.names:
                continue
            timing = self.specs[name].timing
            passed = timing.skip("lease-not-held", expected, now)
            self._expected[name] = passed.next_at
            for skip in () if name in suspended else passed.skips:
                if self._is_news(skipped := Skipped(name, timing.local(skip.last), skip.reason)):
                    self._pool.skip(skipped)
