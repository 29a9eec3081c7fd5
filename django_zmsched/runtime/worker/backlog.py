"""Holds claimed jobs while they wait for a slot and run, until their results go to the writer."""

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

#: If a claimed job waits this many seconds for a slot, we claimed too many, and requeue them.
OVERDUE = 0.3


class Backlog:
    """The in-memory queue of claimed jobs, from which the slots (which run handlers) take them.

    It takes no lock, since locking would cost more than running a no-op job does.
    """

    def __init__(self, intake: Intake, writer: Writer, wake_claimer: threading.Event) -> None:
        self._intake, self._writer, self._wake_claimer = intake, writer, wake_claimer
        #: The jobs that are waiting or running. `put` adds them, and `pass_on` removes them.
        self.unfinished: set[JobExecution] = set()
        self.closed = False
        self._waiting: deque[JobExecution] = deque()
        #: The last job of each `put`. Jobs start in order, so only these are checked for delay.
        self._last_offered: deque[JobExecution] = deque(maxlen=MOST_AHEAD)
        #: The latest job whose result must be stored before we claim more, and when we sent it.
        self._goes_first: tuple[ClaimKey, float] | None = None

    # The slots, which run the handlers, call the following methods.

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> JobExecution | None:
        while job := self._next():
            # After a long wait, as when the process froze, another replica may own it: do not run.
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
        """Give a job's result to the writer, which stores it, and stop tracking the job."""
        self._writer.submit(transition)
        # Claims wait until this result is stored if the job never began, so that it keeps its
        # place, or if a Celery task's process died, so that its error callback runs next.
        lost_child = job.handler.adapter.pool and job.outcome.kind in ("died", "timed-out")
        if job.began is None or lost_child:
            self._goes_first = job.claim.key, time.monotonic()
        if job.began and job.ended:
            self._intake.note_end(job.began, job.ended)
        self.unfinished.discard(job)
        if job.claim.limit_key and not self._waiting:
            self._writer.hurry.set()  # Store it now: its limit may be blocking the next job.
        if self._intake.wants_turn(len(self.unfinished)) and not self._wake_claimer.is_set():
            self._wake_claimer.set()

    # The thread that claims jobs calls the following methods.

    def put(self, jobs: list[JobExecution]) -> None:
        self._intake.note_offer(len(jobs), len(self.unfinished), now := time.monotonic())
        for job in jobs:
            job.offered_at = now
        self.unfinished.update(jobs)
        self._waiting.extend(jobs)
        self._last_offered.extend(jobs[-1:])

    def hand_back_overdue(self) -> float:
        """Requeue all waiting jobs if one waited too long. Returns seconds to the next check."""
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
        """Whether a job that we gave up is not yet requeued, so a claim now would overtake it."""
        if self._goes_first is None:
            return False
        key, at = self._goes_first
        # Wait for that write only briefly, since a locked row must not hold up the other jobs.
        return time.monotonic() - at < START_WITHIN and key in self._writer.unwritten()

    def forget_dropped(self, in_slots: Collection[Execution], looked_at: float) -> None:
        """Forget jobs that are neither waiting nor running, as when a thread died taking one."""
        for job in self.unfinished.difference(in_slots):
            if looked_at - job.offered_at > 2 * START_WITHIN and not self._waiting:
                self.unfinished.discard(job)

    def hand_back_waiting(self) -> None:
        while job := self._next():
            self._hand_back(job)
