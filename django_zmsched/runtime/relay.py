"""Publishes the ids of a queue's due jobs, for another fleet to run."""

import logging
import math
import threading
import time
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

from ..store import db, messages
from .attempt import UNSTARTED, Attempt, Verdict
from .meter import Meter
from .recorder import Recorder

logger = logging.getLogger("django_zmsched")

#: Messages of one queue that may wait at the broker. The rest wait in the table, in order.
MOST_OUTSTANDING = 1000
_AT_A_TIME = 100
#: While the broker fails, one job probes it this often, and the others are left alone.
_PROBE_SECONDS = 1.0


@dataclass(frozen=True)
class Message:
    """What is published for a job. Its arguments stay in the table."""

    job_id: str
    token: int
    name: str
    queue: str
    correlation_id: str


class Transport(Protocol):
    def publish(self, message: Message) -> None:
        """Return once the broker has the message, or else raise."""


class Relay:
    """It has a thread, so that a broker which hangs holds up no other queue."""

    def __init__(self, queue: str, transport: Transport, recorder: Recorder, meter: Meter) -> None:
        self._queue, self._transport, self._recorder = queue, transport, recorder
        self._meter = meter
        self._batches: SimpleQueue[list[Attempt] | None] = SimpleQueue()
        self._failing = self._closed = False
        self._probe_at = -math.inf
        self.unsent: set[Attempt] = set()
        threading.Thread(target=self._run, name="zmsched-relay", daemon=True).start()

    def room(self) -> int:
        if self.unsent or time.monotonic() < self._probe_at:
            return 0
        # Read before the claim: a query that failed after it would strand the claimed jobs.
        self._clocked = db.now(), time.monotonic()
        most = 1 if self._failing else _AT_A_TIME
        return max(0, min(most, MOST_OUTSTANDING - messages.outstanding(self._queue)))

    def put(self, attempts: list[Attempt]) -> None:
        if attempts:
            self.unsent.update(attempts)
            self._batches.put(attempts)

    def close(self) -> None:
        self._closed = True
        self._batches.put(None)
        for attempt in list(self.unsent):
            self._recorder.submit(attempt, UNSTARTED)

    def _run(self) -> None:
        while attempts := self._batches.get():
            verdict = Verdict("published")
            for attempt in attempts:
                if self._closed:
                    return
                # After one failure the rest back off with it: each might wait for a timeout.
                if verdict.kind == "published":
                    verdict = self._publish(attempt)
                self._recorder.submit(attempt, verdict)
                self.unsent.discard(attempt)

    def _publish(self, attempt: Attempt) -> Verdict:
        claim, correlation_id = attempt.claim, attempt.context().correlation_id
        try:
            self._transport.publish(
                Message(claim.id, claim.token, attempt.name, claim.queue, correlation_id)
            )
        except Exception as error:
            if not self._failing:
                logger.exception("Queue %s cannot publish, and will keep trying", self._queue)
            self._failing, self._probe_at = True, time.monotonic() + _PROBE_SECONDS
            self._meter.count("publishes", self._queue, "failed")
            return Verdict("unpublished", type(error).__name__)
        self._failing = False
        if not claim.attempts:
            now, then = self._clocked
            lag = (now - claim.due_at).total_seconds() + time.monotonic() - then
            self._meter.observe("enqueue_lag", self._queue, seconds=[lag])
        self._meter.count("publishes", self._queue, "acknowledged")
        return Verdict("published")
