"""Runs jobs that were lost in two crashes one by one, so that a third can be blamed on one."""

import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from ..store import claims, lifecycle
from .attempt import UNSTARTED, Attempt, Verdict
from .recorder import Recorder


class Isolation:
    def __init__(
        self, recorder: Recorder, lease: float, start: Callable[[Attempt], object]
    ) -> None:
        self._recorder, self._lease, self._start = recorder, lease, start
        self.suspects: deque[Attempt] = deque()
        self._alone: Attempt | None = None
        self._waiting_since = 0.0
        #: Doubles each time that it runs out, so that a suspect does get its turn in the end.
        self._patience = lease

    def __bool__(self) -> bool:
        """While true, nothing else may be claimed."""
        return bool(self.suspects) or self._alone is not None

    def takes(self, attempt: Attempt) -> bool:
        if attempt.claim.crashes < lifecycle.RUNS_ALONE or attempt.claim.started_at is None:
            return False
        if not self.suspects:
            self._waiting_since = time.monotonic()
        self.suspects.append(attempt)
        return True

    def advance(self) -> None:
        """Start the next suspect, if every other result has been written."""
        if self._alone:
            if self._alone in self._recorder.held:
                return
            self._alone, self._waiting_since = None, time.monotonic()
        if not self.suspects:
            return
        if len(self._recorder.held) == len(self.suspects):
            noted = claims.note_running_alone(self.suspects[0].key)
            suspect, self._patience = self.suspects.popleft(), self._lease
            if noted:
                self._alone = suspect
                self._start(suspect)
            else:
                self._recorder.submit(suspect, UNSTARTED)
        elif time.monotonic() - self._waiting_since > self._patience:
            # A long job must not keep the other slots empty, and may itself wait for one of them.
            self._patience *= 2
            self.hand_back(Verdict("deferred", delay=timedelta(seconds=self._patience)))

    def hand_back(self, verdict: Verdict = UNSTARTED) -> None:
        while self.suspects:
            self._recorder.submit(self.suspects.popleft(), verdict)
