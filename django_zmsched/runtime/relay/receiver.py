"""Runs inside another system's worker, such as Celery's, and claims the jobs that messages name."""

import contextvars
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ...common.health import Problem
from ...common.logs import logger
from ...declare import middleware, registry
from ...execution.base import Execution
from ...execution.observers import Observers
from ...execution.runners.event_loop import require_real_threads
from ...execution.runners.isolated.program import Program
from ...execution.runners.resources import Resources
from ...store import db
from ...store.jobs import messages
from ...store.records import ClaimKey
from ..loop import Duty
from ..service import stop
from ..worker import key_watch
from ..worker.pipeline import Pipeline, PipelineService

_LOCKED_PAUSE = 0.02


@dataclass(eq=False)
class Delivery:
    """A broker message that names a job, kept while the thread that received it waits."""

    job_id: str
    token: int
    claim: ClaimKey | None = None
    #: Set once the job's result has been stored, or when there turns out to be nothing to run.
    over: threading.Event = field(default_factory=threading.Event)


class Receiver(PipelineService):
    """Runs relayed jobs in our own threads, since Celery may close its threads' connections."""

    role = "receiver"

    def __init__(self) -> None:
        self.jobs, self._lack_of_keys = key_watch.runnable(registry.load(None).jobs)
        middleware.hooks()
        require_real_threads({name: spec.handler for name, spec in self.jobs.items()})
        super().__init__(None, None, None)
        self.deliveries: set[Delivery] = set()
        self._last_delivery_at = time.monotonic()
        self.pipeline = Pipeline(self.jobs, self.heartbeat, Observers())

    def run(self, job_id: str, token: int, name: str) -> None:
        """Run the job that a broker message names, and wait until its result is stored.

        We must wait because the broker's worker process may exit as soon as this returns.
        """
        # Parse the id and token here, so that a garbled message raises in the caller. In our
        # background loop, it would fail and be retried for ever.
        delivery = Delivery(str(UUID(job_id)), int(token))
        if name not in self.jobs:
            logger.warning("Job %s %s is not in this worker's code, and will wait", name, job_id)
        # Use an empty context, or our threads would inherit this message's trace and Sentry scope.
        contextvars.Context().run(self.start)
        self.deliveries.add(delivery)
        self.wake()
        try:
            self._wait(delivery)
        except Exception:  # Celery's soft time limit raises here, from a signal handler.
            execution = self._execution_of(delivery)
            if execution and execution.began and not execution.timed_out_at:
                execution.timeout = round(time.monotonic() - execution.began, 1)
                execution.time_out()
            self._wait(delivery)
        finally:
            self._last_delivery_at = time.monotonic()
            self.deliveries.discard(delivery)

    def _execution_of(self, delivery: Delivery) -> Execution | None:
        return next((each for each in self.running() if each.claim.key == delivery.claim), None)

    def _wait(self, delivery: Delivery) -> None:
        while not delivery.over.wait(self.lease) and self.is_open:
            # Stop waiting if the handler is not running and the database is unreachable. Either the
            # job's message will be sent again, or its result will be stored later.
            if not self._execution_of(delivery) and not self.heartbeat.vouches_for(self):
                return

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        yield from self._lack_of_keys

    def _start(self) -> None:
        program = Program.needed_by(self.jobs)
        self.pipeline = pipeline = Pipeline(self.jobs, self.heartbeat, Observers(), program)
        pipeline.writer.wake = pipeline.wants_more
        duties = [
            Duty("storing results", pipeline.writer.poll),
            Duty("returning stray claims", pipeline.return_strays_if_due),
            Duty("picking jobs up", self._serve_deliveries),
        ]
        # Claim and store in one thread, so each of Celery's many processes needs fewer connections.
        self.loops = [self.heartbeat.new_loop("receiver", duties, wake=pipeline.wants_more)]
        self.heartbeat.join(self)
        self.heartbeat.start()

    def _serve_deliveries(self) -> float:
        pipeline, deliveries = self.pipeline, list(self.deliveries)
        if not deliveries and time.monotonic() - self._last_delivery_at > Resources.IDLE_SECONDS:
            db.connection().close()  # Each look for stray claims now connects for a moment.
        held = pipeline.held()
        for delivery in deliveries:
            if delivery.claim and delivery.claim not in held:
                delivery.over.set()
        if self.stopping or not self.heartbeat.vouches_for(self):
            return self.lease / 6
        delay = math.inf
        try:
            pipeline.quarantine.advance()
            for delivery in deliveries:
                if not (pipeline.quarantine.active or delivery.claim or delivery.over.is_set()):
                    delay = min(delay, self._pick_up(delivery))
                    pipeline.quarantine.advance()
        except BaseException:
            pipeline.suspect_strays()
            raise
        return min(delay, pipeline.crews[0].backlog.hand_back_overdue(), self.lease / 6)

    def _pick_up(self, delivery: Delivery) -> float:
        pipeline = self.pipeline
        try:
            claim = messages.pick_up(delivery.job_id, delivery.token, pipeline.replica, self.jobs)
        except messages.Locked:
            return _LOCKED_PAUSE
        if claim is None:
            delivery.over.set()
            return math.inf
        delivery.claim = claim.key
        [crew] = pipeline.crews
        if len(crew.slots) <= len(crew.backlog.unfinished):
            crew.slots.add()
        # The sender has applied the job's limit, so do not recompute its limit key. If our code
        # gave another key, the job could go back and forth between us and the sender for ever.
        crew.offer(pipeline.accept(crew, [claim], refile=False))
        return math.inf

    def busy(self) -> bool:
        return bool(self.pipeline.unfinished()) or not self.pipeline.writer.idle

    def _release(self) -> None:
        self.pipeline.crews[0].slots.threads.keep_none()
        self.pipeline.release()
        for delivery in list(self.deliveries):
            delivery.over.set()
        self.heartbeat.leave(self)

    def serves(self) -> dict[str, Any]:
        return {"fleet": True}


#: Receivers are kept by pid, since a forked child has none of its parent's threads.
_receivers: dict[int, Receiver] = {}
_lock = threading.Lock()


def of_this_process() -> Receiver:
    with _lock:
        if os.getpid() not in _receivers:
            _receivers[os.getpid()] = Receiver()
        return _receivers[os.getpid()]


def leave() -> None:
    """Stop this process's receiver at once, since Celery has already waited for its tasks."""
    if receiver := _receivers.get(os.getpid()):
        stop([receiver], 0, hurry=True)
