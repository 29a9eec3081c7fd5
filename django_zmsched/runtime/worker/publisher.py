"""Publishes the ids of a queue's due jobs, for another system's workers to run."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

from ...common import threads
from ...common.health import Problem, Severity, Streak, hang_limit
from ...common.logs import logger
from ...execution.jobs import JobExecution
from ...store import db
from ...store.jobs import messages
from ...store.transitions import Fate, NotPublished, Published, Transition
from ..meter import Meter
from .writer import Writer

#: At most this many of a queue's messages wait at the broker. Further jobs wait in the database.
MOST_OUTSTANDING = 1000
_AT_A_TIME = 100
#: While the broker is failing, we try it with just one job every this many seconds.
_PROBE_SECONDS = 1.0
_PUBLISHED = Published()


@dataclass(frozen=True)
class Message:
    """What is sent to the broker for a job. The job's arguments stay in the database."""

    job_id: str
    token: int
    name: str
    queue: str
    correlation_id: str


class Transport(Protocol):
    def publish(self, message: Message) -> None:
        """Return once the broker has the message, or else raise."""


class Publisher:
    """Sends one queue's jobs to its broker.

    Each publisher has its own thread, so a broker that hangs does not delay other queues.
    """

    def __init__(
        self, queue: str, transport: Transport, writer: Writer, meter: Meter, lease: float
    ) -> None:
        self._queue, self._transport, self._writer, self._meter = queue, transport, writer, meter
        #: Claimed jobs to send. The claimer refills the list once our thread has emptied it.
        self.unsent: list[JobExecution] = []
        self._filled: SimpleQueue[None] = SimpleQueue()
        self._streak, self._lease = Streak(lease), lease
        self._failing = self._closed = False
        self._probe_at = self._active_at = -math.inf
        threads.keep_running("relay", self._run)

    def room(self) -> int:
        if self.unsent or time.monotonic() < self._probe_at:
            return 0
        # `_publish` needs the database's time. Read it now, before any job is claimed, since a
        # query that failed afterwards would leave claimed jobs unsent.
        self._clock_reading = db.now(), time.monotonic()
        most = 1 if self._failing else _AT_A_TIME
        outstanding = messages.outstanding(self._queue, self._writer.count_of(_PUBLISHED))
        return max(0, min(most, MOST_OUTSTANDING - outstanding))

    def put(self, jobs: list[JobExecution]) -> None:
        self._active_at = time.monotonic()
        self.unsent.extend(jobs)
        self._filled.put(None)

    def close(self) -> None:
        """Stop the thread. The worker's shutdown later puts any unsent jobs back in the queue."""
        self._closed = True
        self._filled.put(None)

    def problems(self) -> Iterator[Problem]:
        if self.unsent and time.monotonic() - self._active_at > hang_limit(self._lease):
            yield Problem(Severity.HUNG, f"publishing to queue {self._queue} hangs")
        if why := self._streak.lasting():
            yield Problem(Severity.OUTSIDE, f"queue {self._queue} cannot publish ({why})")

    def _run(self) -> None:
        while not self._closed:
            fate: Fate = _PUBLISHED
            while self.unsent and not self._closed:
                job = self.unsent[0]
                # After one failure, requeue the remaining jobs without trying to send them, since
                # each try might block until it times out.
                if fate is _PUBLISHED:
                    fate = self._publish(job)
                self._writer.submit(Transition(job.claim, job.spec, fate))
                del self.unsent[0]
                self._active_at = time.monotonic()
            self._filled.get()

    def _publish(self, job: JobExecution) -> Fate:
        claim, correlation_id = job.claim, job.context().correlation_id
        message = Message(claim.id, claim.token, job.name, claim.queue, correlation_id)
        try:
            self._transport.publish(message)
        except BaseException as error:
            if not self._failing:
                logger.exception("Queue %s cannot publish, and will keep trying", self._queue)
            self._failing, self._probe_at = True, time.monotonic() + _PROBE_SECONDS
            self._streak.failed(type(error).__name__)
            self._meter.count("publishes", self._queue, "failed")
            return NotPublished(type(error).__name__)
        self._failing = False
        self._streak.ended()
        if not claim.attempts:
            now, then = self._clock_reading
            lag = (now - claim.due_at).total_seconds() + time.monotonic() - then
            self._meter.observe("enqueue_lag", self._queue, seconds=[lag])
        self._meter.count("publishes", self._queue, "acknowledged")
        return _PUBLISHED
