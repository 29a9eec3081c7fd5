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

#: If a claimed job waits this many seconds for a slot, we have claimed too many jobs, so all the
#: waiting ones are requeued.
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
        #: The last job of each call of `put`. Jobs start in order, so if these have not waited too
        #: long, neither have the others.
        self._last_offered: deque[JobExecution] = deque(maxlen=MOST_AHEAD)
        #: The claim of the latest job whose result must be stored before more jobs are claimed, and
        #: the time at which we gave that result to the writer.
        self._goes_first: tuple[ClaimKey, float] | None = None

    # The slots, which run the handlers, call the following methods.

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> JobExecution | None:
        while job := self._next():
            # Do not run a job that has waited too long, as when this process was frozen. Another
            # replica may have taken it over by now.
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
        self._writer.submit_all([Transition(e.claim, job.spec, HANDED_BACK) for e in job.items[1:]])
        self.pass_on(job, Transition(job.claim, job.spec, HANDED_BACK))

    def pass_on(self, job: JobExecution, transition: Transition) -> None:
        """Give a job's result to the writer, which stores it, and stop tracking the job."""
        self._writer.submit(transition)
        # In two cases, nothing more is claimed until this result is stored. A job that never began
        # must get its place in the queue back first. And if the process of a Celery task died, the
        # task's error callback must be the next to run.
        lost_child = job.handler.adapter.pool and job.outcome.kind in ("died", "timed-out")
        if job.began is None or lost_child:
            self._goes_first = job.claim.key, time.monotonic()
        if job.began and job.ended:
            self._intake.note_end(job.began, job.ended)
        self.unfinished.discard(job)
        if job.claim.limit_key and not self._waiting:
            # Store the result at once. Until then the job counts against its limit, which may be
            # keeping the next job from starting.
            self._writer.hurry.set()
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
        """Requeue all waiting jobs if any has waited for a slot for more than `OVERDUE` seconds.

        Returns the number of seconds until this should be called again.
        """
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
        """Whether claiming must wait until the writer has stored a job that we gave back.

        A claim made before then would take later jobs ahead of it.
        """
        if self._goes_first is None:
            return False
        key, at = self._goes_first
        # Wait for that write only briefly, since a locked row must not hold up the other jobs.
        return time.monotonic() - at < START_WITHIN and key in self._writer.unwritten()

    def forget_dropped(self, in_slots: Collection[Execution], looked_at: float) -> None:
        """Forget jobs that are neither waiting nor running.

        Such a job is left behind if a slot's thread dies just after taking it from the backlog.
        """
        for job in self.unfinished.difference(in_slots):
            if looked_at - job.offered_at > 2 * START_WITHIN and not self._waiting:
                self.unfinished.discard(job)

    def hand_back_waiting(self) -> None:
        while job := self._next():
            self._hand_back(job)
