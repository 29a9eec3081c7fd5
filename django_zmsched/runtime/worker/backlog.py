"""Holds a crew's jobs from their claim until the writer has their transitions."""

import math
import threading
import time
from collections import deque
from collections.abc import Collection

from ...execution.base import Execution
from ...execution.jobs import JobExecution
from ...store.jobs.lifecycle import START_WITHIN
from ...store.records import ClaimKey
from ...store.transitions import HANDED_BACK, Transition
from .intake import MOST_AHEAD, Intake
from .writer import Writer

#: A job that has waited this many seconds for a slot shows that the pace has dropped.
OVERDUE = 0.3


class Backlog:
    """The queue from the claiming thread to the slots, whose `Source` it is.

    It takes no lock, which would cost the slots more than a no-op job does.
    """

    def __init__(self, intake: Intake, writer: Writer, wake_claimer: threading.Event) -> None:
        self._intake, self._writer, self._wake_claimer = intake, writer, wake_claimer
        #: The claiming thread adds a job, and `pass_on` removes it.
        self.unfinished: set[JobExecution] = set()
        self.closed = False
        self._waiting: deque[JobExecution] = deque()
        #: The last job of each `put`. Once that job has started, so have those before it.
        self._last_offered: deque[JobExecution] = deque(maxlen=MOST_AHEAD)
        #: The last job that has to be stored before the next claim, and when it was passed on.
        self._goes_first: tuple[ClaimKey, float] | None = None

    # The slots call the following methods.

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> JobExecution | None:
        while job := self._next():
            # A job that has waited this long, as in a freeze, may be another replica's by now.
            if not self.closed and time.monotonic() - job.offered_at < START_WITHIN:
                return job
            self._hand_back(job)
        return None

    def _next(self) -> JobExecution | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _hand_back(self, job: JobExecution) -> None:
        self.pass_on(job, Transition(job.claim, job.spec, HANDED_BACK))

    def pass_on(self, job: JobExecution, transition: Transition) -> None:
        """Give the writer a job's transition, and let go of the job."""
        self._writer.submit(transition)
        # When its child dies, Celery may enqueue an error callback, which should get the slot next.
        lost_child = job.handler.adapter.pool and job.outcome.kind in ("died", "timed-out")
        if job.began is None or lost_child:
            self._goes_first = job.claim.key, time.monotonic()
        if job.began and job.ended:
            self._intake.note_end(job.began, job.ended)
        self.unfinished.discard(job)
        if job.claim.limit_key and not self._waiting:
            self._writer.hurry.set()  # A limit may hold the next job until this one is stored.
        if self._intake.wants_turn(len(self.unfinished)) and not self._wake_claimer.is_set():
            self._wake_claimer.set()

    # The claiming thread calls the following methods.

    def put(self, jobs: list[JobExecution]) -> None:
        self._intake.note_offer(len(jobs), len(self.unfinished), now := time.monotonic())
        for job in jobs:
            job.offered_at = now
        self.unfinished.update(jobs)
        self._waiting.extend(jobs)
        self._last_offered.extend(jobs[-1:])

    def hand_back_overdue(self) -> float:
        """Hand back all waiting jobs if one is overdue. Returns the delay until the next look."""
        offered = self._last_offered
        while offered and (offered[0].began or offered[0] not in self.unfinished):
            offered.popleft()
        if not offered:
            return math.inf
        if (left := offered[0].offered_at + OVERDUE - time.monotonic()) > 0:
            return left
        offered.clear()
        self._intake.note_overdue()
        self.hand_back_waiting()
        return math.inf

    def is_handing_back(self) -> bool:
        """Whether a job is on its way back to the line, where a claim now would overtake it."""
        if self._goes_first is None:
            return False
        key, at = self._goes_first
        # The claimer waits only briefly, since a locked row must not hold up the other jobs.
        return time.monotonic() - at < START_WITHIN and key in self._writer.unwritten()

    def forget_dropped(self, in_slots: Collection[Execution], looked_at: float) -> None:
        """Forget jobs that are neither waiting nor in a slot, as when a thread died taking one."""
        for job in self.unfinished.difference(in_slots):
            if looked_at - job.offered_at > 2 * START_WITHIN and not self._waiting:
                self.unfinished.discard(job)

    def hand_back_waiting(self) -> None:
        while job := self._next():
            self._hand_back(job)
