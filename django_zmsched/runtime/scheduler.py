import math
import threading
import time
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from django.core.exceptions import ImproperlyConfigured

from .. import clock as clocks
from .. import conf, middleware, registry
from ..clock import Clock
from ..registry import Registry
from ..schedulespec import CLUSTER, ScheduleSpec
from ..store.leases import LeaseStore
from ..triggers.timing import Skip
from ..values import Duration
from . import executor
from .cluster import Cluster
from .executor import Execution
from .local import LocalFiring
from .observers import Observers, OnError, OnSkipped, Skipped
from .schedule_run import ClusterRun, ScheduleRun
from .service import Service
from .slots import Slot

R = TypeVar("R", bound=ScheduleRun)


class Scheduler(Service):
    """Fires the schedules of `tasks`, or of every installed app; with `leases`, stored ones too."""

    def __init__(
        self,
        tasks: Iterable[object] | Registry | None = None,
        *,
        clock: Clock | None = None,
        leases: LeaseStore | None = None,
        lease: Duration | None = None,
        grace: Duration | None = None,
        on_error: OnError | None = None,
        on_skipped: OnSkipped | None = None,
    ) -> None:
        self._registry = registry.load(tasks)
        super().__init__(clock, lease, grace)
        specs = [each for each in self._registry.schedules.values() if each.definition.enabled]
        if leases is None and (names := [each.name for each in specs if each.runs == CLUSTER]):
            raise ImproperlyConfigured(
                f"{', '.join(names)}: {CLUSTER} needs a lease store; "
                "pass leases=DatabaseLeaseStore()"
            )
        if isinstance(leases, type):
            raise ImproperlyConfigured(f"leases must be an instance: {leases.__name__}()")
        middleware.hooks()
        for spec in specs:
            _instantiate(spec)
        self._observers = Observers(on_error, on_skipped)
        self._started: set[ScheduleRun] = set()
        #: In the thread of a `tick()`, `.runs` collects what it fires, for it to start and await.
        self._ticking = threading.local()
        self._local_turn, self._cluster_turn = threading.Lock(), threading.Lock()
        self._local_wake, self._cluster_wake = threading.Event(), threading.Event()
        with self._by_hand():
            local = [each for each in specs if each.runs != CLUSTER]
            self._local = LocalFiring(local, _now(), self._start_local, self._skip_local)
            self._cluster = None
            if leases is not None:
                make = partial(self._make, ClusterRun, self._cluster_wake)
                self._cluster = Cluster(
                    self._registry, leases, lambda: self._heartbeat, make, self._launch, self._skip
                )
        self._open = False

    def tick(self) -> None:
        """Fire what is due now, and wait for the runs that this starts."""
        with self._by_hand():
            local_by, cluster_by = _now(), None
            # Again while runs start, for a schedule that is catching up.
            while self._stopping is None:
                fired: list[ScheduleRun] = []
                self._ticking.runs = fired
                try:
                    with self._local_turn:
                        self._local.fire(_now(), local_by)
                    if self._cluster:
                        cluster_by = self._tick_cluster(self._cluster, cluster_by)
                finally:
                    del self._ticking.runs
                    self._see_through(fired)
                if not fired:
                    break

    def _tick_cluster(self, cluster: Cluster, by: datetime | None) -> datetime:
        self._heartbeat.join(self)
        self._heartbeat.poll()
        with self._cluster_turn:
            cluster.settle()
            cluster.sync_if_due()
            by = by or cluster.next_look()[0]
            while cluster.fire(by):
                pass
            cluster.report_races_lost(by)
        return by

    def _see_through(self, started: list[ScheduleRun]) -> None:
        for run in started:
            if executor.must_run_here():
                executor.run_here(run)
                run.end()
            else:
                Slot(run, self._clock, self._lease, "schedule").start()
        next_upkeep = 0.0
        while True:
            finished = all(run.finished_at for run in started)
            if self._cluster and not self._loops:
                try:
                    with self._cluster_turn:
                        self._cluster.settle()
                    if not finished and time.monotonic() > next_upkeep:
                        next_upkeep = time.monotonic() + 0.02
                        self._heartbeat.poll()
                except Exception as error:
                    self._heartbeat.outage.failed("scheduler", error)
                    if finished:
                        raise
            if finished or not self._open:
                return
            time.sleep(0.002)

    def _start(self) -> None:
        loop = self._heartbeat.loop
        # Apart, so that a database that hangs does not hold up the per-replica schedules.
        self._loops = [loop("local", self._poll_local, wake=self._local_wake, database=False)]
        if cluster := self._cluster:
            self._heartbeat.join(self)
            self._heartbeat.start()
            poll = partial(self._poll_cluster, cluster)
            self._loops.append(loop("scheduler", poll, wake=self._cluster_wake))

    def _poll_local(self) -> float:
        with self._local_turn:
            now = _now()
            if self._stopping is None:
                self._local.fire(now, now)
            look = self._local.next_look(now)
        # Not for long, since the host's clock may be set meanwhile.
        return min(5, (look - _now()).total_seconds()) if look else 5

    def _poll_cluster(self, cluster: Cluster) -> float:
        pause = conf.settings().poll_interval
        with self._cluster_turn:
            if not cluster.settle():
                pause = min(pause, 0.1)
            if self._stopping or not self._heartbeat.vouches_for(self):
                return pause
            cluster.sync_if_due()
            now, look = cluster.next_look()
            if look and look <= now:
                if cluster.fire(now):
                    return 0
                cluster.report_races_lost(now)
                # Another replica has the row. Look again soon, to learn the next instant.
                pause = min(pause, 0.25)
                now, look = cluster.next_look(after=now)
            else:
                cluster.report_races_lost(now)
        return min(pause, (look - now).total_seconds()) if look else pause

    def _make(
        self,
        kind: type[R],
        wake: threading.Event,
        spec: ScheduleSpec,
        instant: datetime,
        now: datetime,
    ) -> R:
        return kind(spec, instant, now, self._observers, self._heartbeat.meter, wake.set)

    def _start_local(self, spec: ScheduleSpec, instant: datetime, now: datetime) -> ScheduleRun:
        self._launch(run := self._make(ScheduleRun, self._local_wake, spec, instant, now))
        return run

    def _launch(self, run: ScheduleRun) -> None:
        self._started.difference_update([each for each in list(self._started) if each.finished_at])
        self._started.add(run)
        if hasattr(self._ticking, "runs"):
            self._ticking.runs.append(run)
        else:  # In a thread of its own, so that neither jobs nor other schedules can delay it.
            Slot(run, self._clock, self._lease, "schedule").start()

    def _skip_local(self, spec: ScheduleSpec, skip: Skip) -> None:
        self._skip(Skipped(spec.name, spec.timing.local(skip.first), skip.reason, skip.instants))

    def _skip(self, skipped: Skipped) -> None:
        label = skipped.name if skipped.name in self._registry.schedules else "(stored)"
        self._heartbeat.meter.count("skips", label, skipped.reason, by=skipped.count)
        self._observers.skipped(skipped)

    def _running(self) -> list[Execution]:
        return [run for run in list(self._started) if run.finished_at is None]

    def _busy(self) -> bool:
        return self._local_turn.locked() or self._cluster_turn.locked() or bool(self._running())

    def _release(self) -> None:
        if self._cluster:
            try:
                self._cluster.abandon()
            finally:
                self._heartbeat.leave(self)

    def _serves(self) -> dict[str, Any]:
        specs = self._cluster.specs.values() if self._cluster else ()
        return {
            # Aliases too, so that older replicas stop defining the schedule under its old name.
            "schedules": {name: s.fingerprint for s in specs for name in s.names},
            "local": {
                spec.name: str(spec.timing)
                for spec in self._registry.schedules.values()
                if spec.runs != CLUSTER and spec.definition.enabled
            },
        }

    def _load(self) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def _upkeep(self) -> float:
        return self._cluster.upkeep() if self._cluster else math.inf


def _now() -> datetime:
    return clocks.current().now()


def _instantiate(spec: ScheduleSpec) -> None:
    try:
        if spec.bind:
            spec.bind()
    except Exception as error:
        raise ImproperlyConfigured(f"{spec.name}: its class cannot be made: {error!r}") from error
