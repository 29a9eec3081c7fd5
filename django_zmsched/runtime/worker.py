import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from .. import conf, middleware, registry, values
from ..clock import Clock
from ..context import Claim
from ..registry import Registry
from ..store import db, wakeups
from ..values import Duration
from . import executor
from .attempt import UNSTARTED, Attempt, Owner
from .backlog import Backlog
from .chores import Chores
from .dispatcher import Dispatcher
from .executor import Execution
from .listener import Listener
from .loop import Loop
from .observers import Observers, OnError
from .recorder import Recorder
from .relay import Relay
from .service import Service, stop
from .slots import Slot


class Worker(Service):
    """Runs the jobs of `tasks`, or of every installed app."""

    def __init__(
        self,
        tasks: Iterable[object] | Registry | None = None,
        *,
        clock: Clock | None = None,
        lease: Duration | None = None,
        grace: Duration | None = None,
        concurrency: int | None = None,
        queues: Iterable[str] | None = None,
        on_error: OnError | None = None,
    ) -> None:
        self._registry = registry.load(tasks)
        super().__init__(clock, lease, grace)
        settings = conf.settings()
        slots = settings.concurrency if concurrency is None else concurrency
        self._concurrency = values.count(slots, "concurrency")
        if isinstance(queues, str):
            raise values.refuse("queues", "a list of names", queues)
        self._queues = None if queues is None else {values.queue(q, "a queue") for q in queues}
        self._transports = {
            name: conf.transport(name)
            for name, queue in settings.queues.items()
            if queue.transport and (self._queues is None or name in self._queues)
        }
        middleware.hooks()
        self._observers = Observers(on_error)
        self._max_jobs: float = math.inf
        self._more = threading.Event()
        self._assemble(self._concurrency, relaying=False)

    def _assemble(self, slots: int, *, relaying: bool) -> None:
        recorder = self._recorder = Recorder(lambda: self._heartbeat, self._on_written)
        backlog = self._backlog = Backlog(
            slots, lambda attempt: recorder.submit(attempt, UNSTARTED), self._more.set
        )
        meter, jobs = self._heartbeat.meter, self._registry.jobs
        transports = self._transports if relaying else {}
        self._relays = {q: Relay(q, each, recorder, meter) for q, each in transports.items()}

        def ended(attempt: Attempt) -> None:
            recorder.submit(attempt)
            backlog.finish(attempt)

        def attempt(claim: Claim) -> Attempt:
            return Attempt(claim, jobs[claim.name], owner)

        owner = Owner(self._lease, self._observers, recorder.submit, ended)
        self._dispatcher = Dispatcher(
            replica=self._heartbeat.name,
            lease=self._lease,
            names=jobs,
            queues=self._queues,
            attempt=attempt,
            backlog=backlog,
            recorder=recorder,
            chores=Chores(self._registry, self._lease),
            relays=self._relays,
        )
        self._dispatcher.budget = self._max_jobs

    def run_once(self) -> int:
        """Run jobs until none is due, and return how many were started."""
        if executor.must_run_here() and not self._loops:
            return self._run_here()
        temporary, before = not self._loops, self._dispatcher.started if self._loops else 0
        self.start()
        dispatcher, began = self._dispatcher, time.monotonic()
        try:
            while self._open and not self._stopping and not self._exhausted():
                with self._by_hand():
                    if dispatcher.idle_at > began and self._heartbeat.maintenance.idle():
                        break
                if error := next(filter(None, (loop.error for loop in self._all_loops())), None):
                    raise error
                if not self._recorder.held:
                    self._more.set()
                    self._heartbeat.loops[-1].wake.set()
                time.sleep(0.005)
        finally:
            if temporary and not self._stopping:
                stop([self], math.inf if self._exhausted() else self._grace)
        return dispatcher.started - before

    def _exhausted(self) -> bool:
        return self._dispatcher.budget <= 0

    def _all_loops(self) -> list[Loop]:
        return [*self._loops, *self._heartbeat.loops]

    def _run_here(self) -> int:
        """Without threads or transports: one job at a time, on the caller's connection."""
        self._assemble(1, relaying=False)
        ran = 0
        with self._by_hand():
            self._heartbeat.join(self)
            try:
                began = time.monotonic()
                while self._dispatcher.idle_at < began:
                    self._heartbeat.poll()
                    self._dispatcher.poll(eager=False)
                    while attempt := self._backlog.take(False):
                        executor.run_here(attempt)
                        error = attempt.error
                        attempt.end()
                        ran += 1
                        if isinstance(error, KeyboardInterrupt):
                            raise error
                    self._recorder.flush()
            finally:
                self._heartbeat.leave(self)
        self._open = False
        return ran

    def _start(self) -> None:
        self._assemble(self._concurrency, relaying=True)
        for _ in range(self._concurrency):
            Slot(self._backlog, self._clock, self._lease).start()
        loop = self._heartbeat.loop
        self._loops = [
            loop("claim", self._poll, wake=self._more),
            loop("result", self._recorder.poll_gently, wake=self._recorder.wake),
        ]
        self._listener = None
        if db.connection().vendor == "postgresql":
            self._listener = loop("listen", Listener(self._lease, self._hear).poll)
        wakeups.local.add(self._hear)
        self._heartbeat.join(self)
        self._heartbeat.start()

    def _poll(self) -> float:
        if self._stopping or not self._heartbeat.vouches_for(self):
            self._backlog.shed()
            return conf.settings().poll_interval
        return self._dispatcher.poll()

    def _hear(self) -> None:
        self._dispatcher.heard = True
        self._more.set()

    def _on_written(self) -> None:
        if self._dispatcher.awaits_results():
            self._hear()

    def _quiesce(self) -> None:
        self._backlog.closed = True
        if self._dispatcher.turn.acquire(blocking=False):  # Or else the turn does it as it ends.
            self._dispatcher.hand_back()
            self._dispatcher.turn.release()

    def _running(self) -> list[Execution]:
        return [*self._recorder.running()]

    def _busy(self) -> bool:
        sending = any(relay.unsent for relay in self._relays.values())
        return bool(self._backlog.unfinished) or self._dispatcher.turn.locked() or sending

    def _close(self, deadline: float) -> None:
        wakeups.local.discard(self._hear)
        self._backlog.end_slots()
        for relay in self._relays.values():
            relay.close()
        if self._loops and self._listener:
            self._listener.stop()
        super()._close(deadline)

    def _release(self) -> None:
        self._dispatcher.hand_back()
        self._recorder.abandon()
        self._recorder.return_strays()
        self._heartbeat.leave(self)

    def _serves(self) -> dict[str, Any]:
        queues = None if self._queues is None else sorted(self._queues)
        return {"jobs": sorted(self._registry.jobs), "queues": queues, "slots": self._concurrency}

    def _load(self) -> tuple[int, dict[str, Any]]:
        return self._recorder.load()

    def _upkeep(self) -> float:
        return self._recorder.notice_revoked()
