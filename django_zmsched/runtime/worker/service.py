import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ... import compat, conf
from ...clock import Clock
from ...common import values
from ...common.health import Problem
from ...common.values import Duration
from ...declare import adapters, middleware
from ...declare.registry import Registry
from ...execution.observers import Observers
from ...execution.runners import inline
from ...execution.runners.event_loop import require_real_threads
from ...execution.runners.isolated.program import Program
from ...store import db, wakeups
from ...store.jobs import endings
from ..loop import Duty, Loop
from ..service import Grace, stop
from . import crews, key_watch
from .claimer import Claimer
from .housekeeping import SPACING, Housekeeping
from .listener import Listener
from .pipeline import Pipeline, PipelineService
from .publisher import Publisher


class WorkerService(PipelineService):
    role = "worker"

    def __init__(
        self,
        registry: Registry,
        observers: Observers,
        *,
        clock: Clock | None = None,
        lease: Duration | None = None,
        grace: Duration | None = None,
        concurrency: int | None = None,
        queues: Iterable[str] | None = None,
        max_jobs: int | None = None,
        owns_process: bool = False,
    ) -> None:
        super().__init__(clock, lease, grace)
        self._jobs, self._lack_of_keys = key_watch.runnable(registry.jobs)
        self._observers, self.max_jobs = observers, max_jobs or math.inf
        concurrency = values.optional(values.count)(concurrency, "concurrency")
        self._shares = crews.shares(self._jobs, concurrency)
        if isinstance(queues, str):
            raise values.refuse("queues", "a list of names", queues)
        self._queues = None if queues is None else {values.queue(q, "a queue") for q in queues}
        self._transports = {
            name: conf.transport(name)
            for name, queue in conf.settings().queues.items()
            if queue.transport and (self._queues is None or name in self._queues)
        }
        middleware.hooks()
        self._listening: Loop | None = None
        self._claiming, self._owns_process = False, owns_process
        self._assemble(self._shares, threaded=False)

    def _assemble(self, shares: Sequence[crews.Share], *, threaded: bool) -> None:
        """Build a new pipeline, publishers, housekeeping and claimers.

        The old ones are not reused, since a handler that outlived a shutdown may still use them.
        """
        jobs, is_ours = self._jobs, self._owns_process
        program = Program.needed_by(jobs, same_as_ours=is_ours) if threaded else None
        self.pipeline = pipeline = Pipeline(jobs, self.heartbeat, self._observers, program, shares)
        self._publishers = {
            queue: Publisher(queue, transport, pipeline.writer, self.heartbeat.meter, self.lease)
            for queue, transport in self._transports.items()
            if threaded
        }
        self.housekeeping = Housekeeping(pipeline, self._queues)
        for_all = self.housekeeping.wake, self._queues, self._publishers, self.max_jobs
        self.claimers = [Claimer(pipeline, crew, *for_all) for crew in pipeline.crews]

    def _start(self) -> None:
        require_real_threads({name: spec.handler for name, spec in self._jobs.items()})
        self._assemble(self._shares, threaded=True)
        for library in adapters.libraries:
            library.worker_starts()
        pipeline, new_loop = self.pipeline, self.heartbeat.new_loop
        for crew in pipeline.crews:
            crew.slots.add(crew.size)
        claim = [Duty("returning stray claims", self._return_strays), Duty("claiming", self._claim)]
        store = [Duty("storing results", pipeline.writer.poll_spaced)]
        chores = self.housekeeping.duties()
        self.loops = [
            new_loop("claim", claim, wake=pipeline.wants_more),
            new_loop("result", store, wake=pipeline.writer.wake),
            new_loop("housekeeping", chores, wake=self.housekeeping.wake, spacing=SPACING),
        ]
        if db.vendor().has_notifications and (listen := conf.settings().listen):
            listening = Duty("listening", Listener(self.lease, self._announce).poll)
            alias = listen if isinstance(listen, str) else None
            self._listening = new_loop("listen", [listening], alias=alias)
        keeps = (spec.keep for spec in self._jobs.values() if spec.keep is not None)
        self.heartbeat.pruner.shortest_keep = min(keeps, default=math.inf)
        wakeups.local.add(self._announce)
        self.heartbeat.join(self)
        self.heartbeat.start()

    def _announce(self, only_ready: bool) -> None:
        for claimer in self.claimers:
            claimer.announce(only_ready)

    def _return_strays(self) -> float:
        if not self.heartbeat.vouches_for(self):
            return math.inf
        unsent = (each.claim.key for p in self._publishers.values() for each in list(p.unsent))
        return self.pipeline.return_strays_if_due(unsent)

    def _claim(self) -> float:
        # A shutdown sets `stopping` and then waits while `_claiming` is true. We set `_claiming`
        # before reading `stopping`, so either we see the shutdown or it waits for us.
        self._claiming = True
        try:
            # Claim only after housekeeping's first pass, which may make a more urgent job ready.
            may_claim = self.heartbeat.vouches_for(self) and self.housekeeping.has_begun
            if self.stopping or not may_claim:
                self.pipeline.hand_back_waiting()
                return conf.settings().poll_interval
            # There is one claimer for each group of slots, and they share each queue's concurrency
            # cap. Rotate which one goes first, so that none always takes what the cap allows.
            self.claimers = [*self.claimers[1:], self.claimers[0]]
            return min([claimer.poll() for claimer in self.claimers])
        finally:
            if self.stopping:
                self.pipeline.hand_back_unstarted()
            self._claiming = False

    def run_once(self, until: Callable[[], bool] = lambda: False) -> int:
        """Run jobs until none is due, and return how many were started.

        Where jobs have to run in the calling thread, which no shutdown can then use, `until()` is
        asked before each claim.
        """
        if inline.is_required() and not self.loops:
            return self.run_inline(until)
        temporary, before = not self.loops, self.started() if self.loops else 0
        self.start()
        try:
            self._wait_until_idle()
            if why := self.pipeline.children.last_failure():
                raise ImproperlyConfigured(f"No process can be started for an isolated job: {why}")
        finally:
            if temporary and not self.stopping:
                stop([self], math.inf if self.exhausted() else self.grace)
        return self.started() - before

    def _wait_until_idle(self) -> None:
        claimers, claimed = self.claimers, -1
        wake_claimer = self.pipeline.wants_more.set
        # A finished job may create work for housekeeping, which may in turn make more jobs ready.
        # So wait for each alternately, until no more jobs get claimed.
        while self._await_turn(lambda: min(each.idle_at for each in claimers), wake_claimer):
            before, claimed = claimed, sum(each.claimed for each in claimers)
            if claimed == before:
                break
            self._await_turn(lambda: self.housekeeping.idle_at, self.housekeeping.wake.set)
        if pruning := self.heartbeat.pruning_loop:
            self._await_turn(self._pruned_at, pruning.wake.set)

    def _pruned_at(self) -> float:
        with self.in_callers_thread():
            return math.inf if self.heartbeat.pruner.idle() else -math.inf

    def _await_turn(self, idle_at: Callable[[], float], wake: Callable[[], None]) -> bool:
        """Wait until a background thread has begun and ended a pass in which it found no work.

        `idle_at()` returns when its latest such pass began, and `wake()` prompts another pass.
        Returns False if the worker stops first, or has started `max_jobs`.
        """
        began = time.monotonic()
        while self.is_open and not self.stopping and not self.exhausted():
            if idle_at() > began:
                return True
            for loop in filter(None, [*self.all_loops(), self.heartbeat.pruning_loop]):
                if loop.error is not None:
                    raise loop.error
            if self.pipeline.idle:
                wake()
            time.sleep(0.005)
        return False

    def run_inline(self, until: Callable[[], bool] = lambda: False) -> int:
        """Like `run_once`, but run the jobs one at a time in the calling thread.

        No job is sent to a broker.
        """
        self._assemble([crews.Share(self._jobs, 1, claims_ahead=False)], threaded=False)
        with self.in_callers_thread():
            self.heartbeat.join(self)
            try:
                called = self._run_until_idle(until)
            finally:
                self.heartbeat.leave(self)
        self.is_open = False
        return called

    def _run_until_idle(self, until: Callable[[], bool]) -> int:
        called, [claimer], [crew] = 0, self.claimers, self.pipeline.crews
        while called < self.max_jobs and not until():
            hooks = len(compat.commit_hooks(db.connection()))
            self.heartbeat.poll()
            changed = self.housekeeping.do_all()
            claimed, was_idle = claimer.claimed, self.pipeline.idle
            claimer.poll()
            while execution := crew.backlog.take():
                crew.work(execution, inline.Inline())
                called += 0 if execution.began is None else execution.job_count
                if isinstance(execution.error, KeyboardInterrupt):
                    raise execution.error
            self.pipeline.writer.flush()
            endings.announce_uncommitted(hooks)
            if was_idle and not changed and claimer.claimed == claimed:
                break
        return called

    def started(self) -> int:
        return self.pipeline.started()

    def exhausted(self) -> bool:
        """Whether the worker has started `max_jobs`, and so will claim no more."""
        return self.max_jobs < math.inf and self.started() >= self.max_jobs

    def stop_taking_work(self, grace: Grace) -> None:
        was_working = self.loops and not self.stopping
        for crew in self.pipeline.crews:
            crew.backlog.closed = True
        self.pipeline.hand_back_waiting()
        self.pipeline.children.keep_none()
        super().stop_taking_work(grace)
        for library in adapters.libraries if was_working else ():
            library.worker_winds_down()

    def busy(self) -> bool:
        sending = any(publisher.unsent for publisher in self._publishers.values())
        return self._claiming or sending or bool(self.pipeline.unfinished())

    def _stop_threads(self, deadline: float) -> None:
        wakeups.local.discard(self._announce)
        for crew in self.pipeline.crews:
            crew.slots.threads.keep_none()
        for publisher in self._publishers.values():
            publisher.close()
        if self._listening:
            self._listening.stop()
        super()._stop_threads(deadline)
        for library in adapters.libraries:
            library.worker_stops()

    def _release(self) -> None:
        self.pipeline.release()
        for claimer in self.claimers:
            claimer.turns.save()
        self.heartbeat.leave(self)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        yield from self._lack_of_keys
        for claimer in self.claimers:
            yield from claimer.watch.problems(self.heartbeat.outage.reachable_since)
        for publisher in self._publishers.values():
            yield from publisher.problems()

    def serves(self) -> dict[str, Any]:
        queues = None if self._queues is None else sorted(self._queues)
        served = {"jobs": sorted(self._jobs), "queues": queues}
        # `pool_slots` is the number of slots that run Celery's tasks. If those have a group of
        # their own, it is the last one.
        sizes = [share.size for share in self._shares]
        return {**served, "slots": sum(sizes), "pool_slots": sizes[-1]}
