"""The jobs that wait for a slot or have one, and how many more are worth claiming ahead."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

from ...execution.base import Execution
from ...execution.conclusion import Result, conclude
from ...execution.decision import Decision
from ...execution.jobs import JobExecution
from ...execution.observers import Observers
from ...store.jobs.lifecycle import START_WITHIN
from ...store.records import ClaimKey
from .writer import Writer

#: Claim ahead this many seconds of work, at the measured pace, and at most so many jobs.
AHEAD, MOST_AHEAD = 0.1, 3000
#: A job that has waited this long shows that the pace has dropped.
OVERDUE = 0.3
_QUICKEST_GROWTH = 8


class Backlog:
    """The queue from the claiming thread to the slots, whose `Source` it is.

    It takes no lock, which would cost the slots more than a no-op job does.
    """

    def __init__(self, writer: Writer, observers: Observers, running_low: threading.Event) -> None:
        self._writer, self._observers, self._running_low = writer, observers, running_low
        #: The claiming thread adds a job. Whoever gives its result to the writer then removes it.
        self.unfinished: set[JobExecution] = set()
        #: `running_low` is set when a job ends and no more than this many are unfinished.
        self.low_water: float = -1
        self.closed = False
        #: Called when jobs have been put.
        self.fill_slots: Callable[[], object] = lambda: None
        self._waiting: deque[JobExecution] = deque()
        #: The last job of each claim. When that has started, so have the others.
        self._last_offered: deque[JobExecution] = deque(maxlen=MOST_AHEAD)
        #: The last job of the last claim, and how many that had.
        self._last_put: tuple[JobExecution | None, int] = None, 0
        #: The last job whose result has to be stored before the next claim, and when it ended.
        self._handed_back: tuple[ClaimKey, float] | None = None
        #: Slots count here without a lock. A count that is lost only makes a claim smaller.
        self._quick = self._quick_seen = 0
        self._pace, self._paced_at = 0.0, time.monotonic()

    # For the slots.

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self) -> JobExecution | None:
        while execution := self._next():
            # After a freeze, the job may long have been given to another replica.
            if not self.closed and time.monotonic() - execution.offered_at < START_WITHIN:
                return execution
            self.finish(execution)
        return None

    def _next(self) -> JobExecution | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def finish(self, execution: JobExecution) -> None:
        execution.await_report()
        self._writer.submit(result := conclude(execution, self._observers))
        # The end of a pool's process may enqueue a report, which should get the free slot.
        lost = execution.handler.pool and result.outcome.kind in ("died", "timed-out")
        if execution.began is None or lost:
            self._handed_back = execution.claim.key, time.monotonic()
        self.unfinished.discard(execution)
        if execution.claim.limit_key and not self._waiting:
            self._writer.hurry.set()  # The slot's next job may be held until this one is stored.
        if execution.began and execution.ended and execution.ended - execution.began < AHEAD:
            self._quick += 1
        if len(self.unfinished) <= self.low_water:
            self.low_water = -1
            self._running_low.set()

    def report_timeout(self, execution: JobExecution) -> None:
        """The attempt is spent at once, though the handler keeps its claim until it ends."""
        assert execution.interruption is not None
        if not execution.committed:
            outcome = execution.outcome(None)
            self._writer.submit(
                Result(execution.claim, execution.spec, Decision("overdue"), outcome)
            )
        self._observers.failed(execution.context(), execution.interruption)

    # For the claiming thread.

    def put(self, executions: list[JobExecution]) -> None:
        now = time.monotonic()
        if not self.unfinished:
            self._heed_idle_slots()
        self._last_put = executions[-1] if executions else None, len(executions)
        for execution in executions:
            execution.offered_at = now
        self.unfinished.update(executions)
        self._waiting.extend(executions)
        self._last_offered.extend(executions[-1:])
        self.fill_slots()

    def _heed_idle_slots(self) -> None:
        """While they wait for a slow claim, the measured pace is the claim's and not theirs."""
        last, count = self._last_put
        if last and last.ended:
            fits = count * AHEAD / max(last.ended - last.offered_at, 1e-6)
            self._pace = max(self._pace, min(fits / 2, _QUICKEST_GROWTH * count))

    def ahead(self) -> int:
        """How many quick jobs end in `AHEAD` seconds, by a moving average."""
        now, quick = time.monotonic(), self._quick
        periods = max(now - self._paced_at, 1e-6) / AHEAD
        kept = math.exp(-periods)
        self._pace = self._pace * kept + (quick - self._quick_seen) / periods * (1 - kept)
        self._paced_at, self._quick_seen = now, quick
        return min(int(self._pace), MOST_AHEAD)

    def hand_back_overdue(self) -> float:
        """Hand back all that waits, if any has waited too long. Returns when to look again."""
        offered = self._last_offered
        while offered and (offered[0].began or offered[0] not in self.unfinished):
            offered.popleft()
        if not offered:
            return math.inf
        if (left := offered[0].offered_at + OVERDUE - time.monotonic()) > 0:
            return left
        offered.clear()
        self._pace = 0
        self.hand_back_waiting()
        return math.inf

    def is_handing_back(self) -> bool:
        """Whether a job, or the report of one, is on its way to the line ahead of a claim."""
        if self._handed_back is None:
            return False
        key, at = self._handed_back
        # Not for long, since a row that somebody has locked must not hold up the others.
        return time.monotonic() - at < START_WITHIN and key in self._writer.unwritten()

    def forget_dropped(self, in_slots: Collection[Execution], looked_at: float) -> None:
        """A thread that died may have taken a job and not got as far as putting it in its slot."""
        for execution in self.unfinished.difference(in_slots):
            if looked_at - execution.offered_at > 2 * START_WITHIN and not self._waiting:
                self.unfinished.discard(execution)

    # For any thread.

    def hand_back_waiting(self) -> None:
        while execution := self._next():
            self.finish(execution)
