"""The far end of a relay: a replica inside another system's worker, which claims when told to."""

import contextvars
import logging
import math
import os
import threading
import time
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any
from uuid import UUID

from .. import middleware, registry
from ..store import messages
from .attempt import Attempt, Owner
from .executor import Execution
from .isolation import Isolation
from .observers import Observers
from .recorder import Recorder
from .service import Service
from .slots import Slot

logger = logging.getLogger("django_zmsched")

_LOCKED_PAUSE = 0.02


@dataclass(eq=False)
class _Delivery:
    job_id: str
    token: int
    attempt: Attempt | None = None
    #: Set when there is nothing to run, or when the verdict has been written.
    over: threading.Event = field(default_factory=threading.Event)


class Fleet(Service):
    """Handlers run in our slots: the host closes its own threads' connections as it sees fit."""

    def __init__(self) -> None:
        self._jobs = registry.load(None).jobs
        middleware.hooks()
        super().__init__(None, None, None)
        self._recorder = Recorder(lambda: self._heartbeat, self._on_written)
        submit = self._recorder.submit
        self._owner = Owner(self._lease, Observers(), submit, submit)
        self._deliveries: set[_Delivery] = set()
        self._startable: SimpleQueue[Attempt | None] = SimpleQueue()
        self._slots = 0
        self._isolation = Isolation(self._recorder, self._lease, self._launch)
        self._strays_at = time.monotonic()

    def run(self, job_id: str, token: int, name: str) -> None:
        """Return when the job's result is stored, since the host may then end the process."""
        # A garbled message must fail here, since our loop would retry it for ever.
        delivery = _Delivery(str(UUID(job_id)), int(token))
        if name not in self._jobs:
            logger.warning("Job %s %s is not in this worker's code, and will wait", name, job_id)
        # Or our threads would keep the first message's trace and Sentry scope for good.
        contextvars.Context().run(self.start)
        self._deliveries.add(delivery)
        self._wake()
        try:
            self._wait(delivery)
        except Exception:  # A host's soft time limit, raised in this thread by a signal handler.
            attempt = delivery.attempt
            if attempt and attempt.began and not attempt.ended and not attempt.timed_out_at:
                attempt.timeout = round(time.monotonic() - attempt.began, 1)
                attempt._time_out()
            self._wait(delivery)
        finally:
            self._deliveries.discard(delivery)

    def _wait(self, delivery: _Delivery) -> None:
        while not delivery.over.wait(self._lease) and self._open:
            running = delivery.attempt is not None and delivery.attempt.verdict is None
            # The database is gone. The job will be sent again, or its verdict written later.
            if not running and not self._heartbeat.vouches_for(self):
                return

    def take(self, wait: bool) -> Execution | None:
        return self._startable.get() if wait else None

    def _start(self) -> None:
        # One loop for claims and results, since a fleet has many processes and each connects.
        self._loops = [self._heartbeat.loop("fleet", self._poll, wake=self._recorder.wake)]
        self._heartbeat.join(self)
        self._heartbeat.start()

    def _poll(self) -> float:
        delay = self._recorder.poll()
        if self._stopping or not self._heartbeat.vouches_for(self):
            return min(delay, self._lease / 6)
        try:
            if time.monotonic() - self._strays_at > self._lease / 3:
                self._recorder.return_strays()
                self._strays_at = time.monotonic()
            self._isolation.advance()
            for delivery in list(self._deliveries):
                if not (self._isolation or delivery.attempt or delivery.over.is_set()):
                    delay = min(delay, self._pick_up(delivery))
                    self._isolation.advance()
        except Exception:
            self._strays_at = -math.inf
            raise
        return min(delay, self._lease / 6) if self._isolation else delay

    def _pick_up(self, delivery: _Delivery) -> float:
        replica = self._heartbeat.name
        try:
            claim = messages.pick_up(delivery.job_id, delivery.token, replica, self._jobs)
        except messages.Locked:
            return _LOCKED_PAUSE
        if claim is None:
            delivery.over.set()
            return math.inf
        self._recorder.held.add(attempt := Attempt(claim, self._jobs[claim.name], self._owner))
        delivery.attempt = attempt
        # The relay has put it through a limit. If their code differs, each would send it back.
        if (objection := attempt.objection()) and objection.kind != "refile":
            self._recorder.submit(attempt, objection)
        elif not self._isolation.takes(attempt):
            self._launch(attempt)
        return math.inf

    def _launch(self, attempt: Attempt) -> None:
        if self._slots < len(self._recorder.held):
            self._slots += 1
            Slot(self, self._clock, self._lease).start()
        self._startable.put(attempt)

    def _on_written(self) -> None:
        for delivery in list(self._deliveries):
            if delivery.attempt and delivery.attempt not in self._recorder.held:
                delivery.over.set()

    def _running(self) -> list[Execution]:
        return [*self._recorder.running()]

    def _busy(self) -> bool:
        return bool(self._recorder.held - {*self._isolation.suspects})

    def _release(self) -> None:
        while self._slots:
            self._slots -= 1
            self._startable.put(None)
        self._isolation.hand_back()
        self._recorder.abandon()
        for delivery in list(self._deliveries):
            delivery.over.set()
        self._recorder.return_strays()
        self._heartbeat.leave(self)

    def _serves(self) -> dict[str, Any]:
        return {"fleet": True}

    def _load(self) -> tuple[int, dict[str, Any]]:
        return self._recorder.load()

    def _upkeep(self) -> float:
        return self._recorder.notice_revoked()


#: By pid, since a forked child has none of its parent's threads.
_fleets: dict[int, Fleet] = {}
_lock = threading.Lock()


def of_this_process() -> Fleet:
    with _lock:
        if os.getpid() not in _fleets:
            _fleets[os.getpid()] = Fleet()
        return _fleets[os.getpid()]


def leave() -> None:
    """The host has done its own waiting by now, so what still runs is handed back at once."""
    if fleet := _fleets.get(os.getpid()):
        fleet.shutdown(0)
