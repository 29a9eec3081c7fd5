"""Runs a job alone after it was caught in two crashes, so that a third can be blamed on it."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

from ...common.logs import log_job
from ...execution.jobs import JobExecution
from ...store.jobs import claims
from ...store.limits import starts
from ...store.transitions import HANDED_BACK, Deferred, Fate, Transition
from .crews import Crew
from .writer import Writer

_ALONE = "was lost in two crashes, so this process starts no other job until it has ended"


class Quarantine:
    """Holds jobs suspected of causing crashes until each can run alone. It is not thread-safe."""

    def __init__(self, crews: Sequence[Crew], writer: Writer, lease: float) -> None:
        self._crews, self._writer, self._lease = crews, writer, lease
        self.suspects: deque[JobExecution] = deque()
        #: Jobs added since the last `advance`, which must tell each one's rate limit that the job
        #: has not started yet.
        self._arrivals: deque[JobExecution] = deque()
        self._one_is_running = False
        self._waiting_since = 0.0
        #: How many seconds a quarantined job waits for the other jobs to end before it is requeued.
        #: This doubles each time that happens.
        self._patience = lease
        #: When the quarantine last began to keep other jobs from being claimed.
        self._active_since = 0.0
        #: The start and deadline of a break in the quarantine, during which ordinary jobs run.
        self._pause: tuple[float, float] | None = None

    @property
    def active(self) -> bool:
        """Whether a quarantined job runs or is about to, so that no other job may be claimed."""
        return self._one_is_running or bool(self.suspects and not self._pause)

    def add(self, suspect: JobExecution) -> None:
        if not self.active:
            self._waiting_since = self._active_since = time.monotonic()
        self.suspects.append(suspect)
        self._arrivals.append(suspect)

    def advance(self, caught_up_at: float = math.inf) -> None:
        """Start the next quarantined job, if every other job has ended and its result is stored.

        Several slow quarantined jobs in a row would starve the queues. So once they have occupied
        the process for longer than a lease period, the quarantine pauses for as long again, to let
        ordinary jobs run. The pause ends early if no ordinary job is ready.
        """
        while self._arrivals:
            starts.postpone([self._arrivals.popleft().claim])
        now = time.monotonic()
        others_run = any(each.backlog.unfinished for each in self._crews)
        others_are_over = not others_run and self._writer.idle
        if self._one_is_running:
            if not others_are_over:
                return
            self._one_is_running, self._waiting_since = False, now
            if (kept := now - self._active_since) > self._lease:
                self._pause = now, now + kept
        if self._pause:
            began, ends = self._pause
            if caught_up_at < began and now < ends:
                return
            self._pause, self._waiting_since, self._active_since = None, now, now
        if self.suspects and others_are_over:
            self._start(self.suspects.popleft())
        elif self.suspects and now - self._waiting_since > self._patience:
            # Another job is taking too long to end, so requeue the quarantined jobs with a delay.
            # Waiting longer would keep the other slots idle, and the running job may itself be
            # waiting for a job that cannot start meanwhile.
            self._patience *= 2
            self.hand_back(Deferred(timedelta(seconds=self._patience)))

    def _start(self, suspect: JobExecution) -> None:
        """Start a quarantined job, or requeue it. If this raises, `return_strays` requeues it."""
        self._patience = self._lease
        has_room = not suspect.claim.limit_key or starts.confirm(suspect.claim)
        if has_room and claims.record_running_alone(suspect.claim):
            self._one_is_running = True
            log_job(logging.WARNING, suspect.claim, _ALONE)
            crew = next(each for each in self._crews if suspect.claim.name in each.jobs)
            crew.offer([suspect])
        else:
            self._writer.submit(Transition(suspect.claim, suspect.spec, HANDED_BACK))

    def hand_back(self, fate: Fate = HANDED_BACK) -> None:
        while self.suspects:
            suspect = self.suspects.popleft()
            self._writer.submit(Transition(suspect.claim, suspect.spec, fate))
