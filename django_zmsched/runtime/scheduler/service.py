"""A scheduler: one thread fires once-per-replica schedules, and another once-per-cluster ones."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ... import clock as clocks
from ... import conf
from ...clock import Clock
from ...common.health import Problem, Severity
from ...common.values import Duration
from ...declare import middleware
from ...declare.registry import Registry
from ...declare.schedulespec import CLUSTER, ScheduleSpec
from ...execution.observers import Observers
from ...execution.runners import inline
from ...execution.runners.event_loop import require_real_threads
from ...store import db
from ...store.schedules.leases import LeaseStore
from ..heartbeat import Heartbeat
from ..loop import Duty
from ..service import Grace, Service
from .cluster import ClusterSchedules
from .executions import ScheduleExecution
from .local import LocalSchedules
from .pool import RunPool


class SchedulerService(Service):
    role = "scheduler"

    def __init__(
        self,
        registry: Registry,
        leases: LeaseStore | None,
        observers: Observers,
        *,
        clock: Clock | None = None,
        lease: Duration | None = None,
        grace: Duration | None = None,
    ) -> None:
        super().__init__(clock, lease, grace)
        self._schedules = registry.schedules
        specs = [each for each in registry.schedules.values() if each.definition.enabled]
        _check(specs, leases)
        self._local_specs = [each for each in specs if each.runs != CLUSTER]
        # Use two pools, so that cluster runs waiting for the database delay no per-replica run.
        self._local_pool, self._cluster_pool = self._pools = [
            RunPool(self.clock, self.lease, observers, self.heartbeat.meter, registry.schedules)
            for _ in range(2)
        ]
        #: These locks keep each firing thread from working at the same time as a `tick()` call.
        self._local_turn, self._cluster_turn = threading.Lock(), threading.Lock()
        with self.in_callers_thread():
            self._local = LocalSchedules(self._local_specs, _now(), self._local_pool)
            self.cluster: ClusterSchedules | None = None
            if leases is not None:
                self.cluster = ClusterSchedules(registry, leases, self._cluster_pool, self.lease)
        self.is_open = False
        #: When the last shutdown began, in seconds by the scheduler's clock.
        self._stopped_at = 0.0

    def use_heartbeat(self, heartbeat: Heartbeat) -> None:
        super().use_heartbeat(heartbeat)
        for pool in self._pools:
            pool.meter = heartbeat.meter

    def _start(self) -> None:
        require_real_threads({name: spec.handler for name, spec in self._schedules.items()})
        new_loop = self.heartbeat.new_loop
        duties = [Duty("firing local schedules", self._fire_local)]
        self.loops = [new_loop("local", duties, wake=self._local_pool.changed, database=False)]
        if cluster := self.cluster:
            self.heartbeat.join(self)
            self.heartbeat.start()
            duties = [
                Duty("recording runs", partial(self._record, cluster)),
                Duty("writing schedules' definitions", partial(self._sync, cluster)),
                Duty("firing schedules", partial(self._fire_cluster, cluster)),
            ]
            self.loops.append(new_loop("scheduler", duties, wake=self._cluster_pool.changed))

    def _fire_local(self) -> float:
        with self._local_turn:
            now = _now()
            if self.stopping is None:
                self._local.fire(now, now)
            self._local_pool.start_waiting()
            look = self._local.next_look(now)
        # Sleep for five seconds at most, so that we notice if the host's clock is changed.
        return min(5, (look - _now()).total_seconds()) if look else 5

    def _record(self, cluster: ClusterSchedules) -> float:
        with self._cluster_turn:
            written = cluster.active.record(self.heartbeat.name, self.heartbeat.meter)
        return math.inf if written else 0.1

    def _may_fire(self) -> bool:
        return not self.stopping and self.heartbeat.vouches_for(self)

    def _sync(self, cluster: ClusterSchedules) -> float:
        with self._cluster_turn:
            if self._may_fire():
                cluster.sync_if_due(self.heartbeat)
        return math.inf

    def _fire_cluster(self, cluster: ClusterSchedules) -> float:
        with self._cluster_turn:
            if self._may_fire():
                return cluster.poll(self.heartbeat)
        return conf.settings().poll_interval

    def tick(self) -> None:
        with self.in_callers_thread():
            local_by, cluster_by, added = _now(), None, None
            # Repeat while new runs start, since a schedule may be catching up on missed instants.
            while self.stopping is None and added != (added := [p.added for p in self._pools]):
                earlier = set(self.running())
                try:
                    with self._local_turn:
                        self._local.fire(_now(), local_by)
                    if self.cluster:
                        cluster_by = self._tick_cluster(self.cluster, cluster_by)
                finally:
                    self._see_through([run for run in self.running() if run not in earlier])

    def _tick_cluster(self, cluster: ClusterSchedules, by: datetime | None) -> datetime:
        self.heartbeat.join(self)
        self.heartbeat.poll()
        self._record(cluster)
        with self._cluster_turn:
            cluster.sync_if_due(self.heartbeat)
            cluster.fire_all(by := by or db.now(), self.heartbeat)
        return by

    def _see_through(self, started: Sequence[ScheduleExecution]) -> None:
        """Start these runs, and wait for them to finish.

        If the scheduler has no background threads, also send heartbeats and record the runs here.
        """
        for pool in self._pools if started else ():
            if inline.is_required():
                pool.run_waiting_inline()
            else:
                pool.start_waiting()
        next_beat = 0.0
        while True:
            finished = all(run.final for run in started)
            if self.cluster and not self.loops:
                try:
                    self._record(self.cluster)
                    if not finished and time.monotonic() > next_beat:
                        next_beat = time.monotonic() + 0.02
                        self.heartbeat.poll()
                except Exception as error:
                    self.heartbeat.outage.hit("recording runs", error)
                    if finished:
                        raise
            if finished or not self.is_open:
                return
            time.sleep(0.002)

    def running(self) -> Sequence[ScheduleExecution]:
        return [run for pool in self._pools for run in pool.unfinished()]

    def busy(self) -> bool:
        return self._local_turn.locked() or self._cluster_turn.locked() or bool(self.running())

    def stop_taking_work(self, grace: Grace) -> None:
        if self.stopping is None:
            with self.in_callers_thread():
                self._stopped_at = clocks.elapsed()
        super().stop_taking_work(grace)

    def _release(self) -> None:
        if cluster := self.cluster:
            try:
                cluster.active.abandon()
                cluster.active.record(self.heartbeat.name, self.heartbeat.meter)
                cluster.synced_among = None
                ago = clocks.elapsed() - self._stopped_at
                cluster.lapses.depart(self.heartbeat.name, self.serves()["schedules"], ago)
            finally:
                self.heartbeat.leave(self)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        for pool in self._pools:
            yield from pool.problems()
        if self.cluster and (why := self.cluster.lease_store_streak.lasting()):
            yield Problem(Severity.OUTSIDE, f"the lease store keeps failing ({why})")

    def serves(self) -> dict[str, Any]:
        specs = self.cluster.specs.values() if self.cluster else ()
        return {
            # List each schedule under its former names too. Replicas with older code then see that
            # we define it, and stop storing their own definition under the old name.
            "schedules": {name: spec.fingerprint for spec in specs for name in spec.names},
            "resume_after": conf.settings().resume_after,
            "local": {spec.name: str(spec.timing) for spec in self._local_specs},
        }

    def load(self) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def keep_hold(self) -> float:
        return self.cluster.active.renew() if self.cluster else math.inf


def _now() -> datetime:
    return clocks.current().now()


def _check(specs: Sequence[ScheduleSpec], leases: LeaseStore | None) -> None:
    if leases is None and (names := [each.name for each in specs if each.runs == CLUSTER]):
        raise ImproperlyConfigured(
            f"{', '.join(names)}: {CLUSTER} needs a lease store; pass leases=DatabaseLeaseStore()"
        )
    if isinstance(leases, type):
        raise ImproperlyConfigured(f"leases must be an instance: {leases.__name__}()")
    middleware.hooks()
    for spec in specs:
        try:
            if spec.bind:
                spec.bind()
        except Exception as error:
            message = f"{spec.name}: its class cannot be made: {error!r}"
            raise ImproperlyConfigured(message) from error
