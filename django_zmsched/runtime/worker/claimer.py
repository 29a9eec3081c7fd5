"""Decides what to claim: queues take turns, and no more than the slots can start soon."""

import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, zip_longest
from uuid import UUID

from ... import conf
from ...execution.jobs import JobExecution
from ...store import db, wakeups
from ...store.jobs import claims
from ...store.records import Claim
from ..progress import Progress
from .pipeline import Pipeline
from .publisher import Publisher

#: A claim locks as many rows of each name as it may take, so many names make it smaller.
_MOST_LOCKED = 6000
#: With more names than this, seeking each costs more than asking which have work.
_MOST_GUESSED = 100


class Claimer:
    """It belongs to the claiming thread. Other threads only call `announce` and read."""

    def __init__(
        self,
        pipeline: Pipeline,
        wake_housekeeping: threading.Event,
        slots: int,
        queues: Collection[str] | None,
        publishers: Mapping[str, Publisher],
        max_jobs: float = math.inf,
    ) -> None:
        self._pipeline, self._backlog, self._slots = pipeline, pipeline.backlog, slots
        self._queues, self._publishers, self._max_jobs = queues, publishers, max_jobs
        self._caps = {n: q.concurrency for n, q in conf.settings().queues.items() if q.concurrency}
        #: How many jobs it has claimed, whatever became of them.
        self.claimed = 0
        #: When the last turn began that held nothing and found nothing.
        self.idle_at = -math.inf
        #: Claims in a row that got nothing, because the ready rows were locked.
        self.misses = 0
        self.progress = Progress(pipeline.lease)
        self._announced = self._was_announced = False
        self._wake_housekeeping = wake_housekeeping
        #: The queues that have work, in the order of their next turns.
        self._line: list[str] = []
        #: The queue that had work last, if it was the only one.
        self._likely: str | None = None
        #: Jobs that could not be claimed, and that others have got past since.
        self._passed: set[UUID] = set()
        self._blocking: set[UUID] = set()
        self._started_seen = 0

    def announce(self) -> None:
        """Somebody says that there may be work."""
        self._announced = True
        self._pipeline.wants_more.set()

    def poll(self, *, ahead: bool = True) -> float:
        began, claimed, was_idle = time.monotonic(), self.claimed, self._holds_nothing()
        announced, self._announced = self._announced, False
        # A further announcement within `QUIET` is not sent, so we look again by then.
        delays = [wakeups.QUIET if announced else conf.settings().poll_interval]
        try:
            self._backlog.hand_back_overdue()
            self._pipeline.quarantine.advance()
            if announced and was_idle:
                self._claim_by_guess()
            if self._pipeline.writer.behind:
                delays.append(0.1)
            elif not self._pipeline.quarantine.active:
                self._claim(self._backlog.ahead() if ahead else 0, delays)
        except BaseException:
            self._pipeline.suspect_strays()
            raise
        # An announcement may be about a date or a limit. But a job that it has brought starts
        # first, and housekeeping hears of it with our second look.
        if self._was_announced or (announced and self.claimed == claimed):
            self._wake_housekeeping.set()
        self._was_announced = announced
        if self._pipeline.quarantine.active:
            delays.append(0.02)
        if was_idle and self.claimed == claimed:
            self.idle_at = began
        return min(*delays, self._backlog.hand_back_overdue())

    def _holds_nothing(self) -> bool:
        return not any(each.unsent for each in self._publishers.values()) and self._pipeline.idle

    def _allowance(self) -> float:
        """How many more jobs may be offered to the slots before `max_jobs` could be passed."""
        if self._max_jobs == math.inf:
            return math.inf
        # In this order, a job that starts in between counts twice, which is the safe side.
        waiting = sum(not each.began for each in list(self._backlog.unfinished))
        return max(0, self._max_jobs - waiting - self._pipeline.slots.started())

    def _claim_by_guess(self) -> None:
        """Start an idle worker's next job a round trip sooner, before asking what has work."""
        names = self._pipeline.jobs
        if self._line or not self._likely or len(names) > _MOST_GUESSED:
            return
        # Only this statement heeds a queue's pause by itself.
        if db.vendor().has_own_job_statements and self._allowance():
            # So that the next claim follows a look at every queue, and no guess starves another.
            self._line = [self._likely]
            self._offer(self._pipeline.accept(self._take(self._likely, list(names), 1)))

    def _claim(self, ahead: int, delays: list[float]) -> None:
        """Fill the backlog, once half of what it holds ahead is gone."""
        if resting := self._pipeline.slots.resting():
            delays.append(0.25)  # Nothing wakes us when a slot has rested.
        backlog, full = self._backlog, self._slots - resting + ahead
        # Set before the look at the room, so that a job which ends meanwhile wakes the loop.
        backlog.low_water = low_water = full - 1 - ahead // 2
        unfinished = len(backlog.unfinished)
        room = int(min(full - unfinished, self._allowance())) if unfinished <= low_water else 0
        if not room and not self._publishers:
            return
        ready = self._ready_names()
        for queue in ready.keys() & self._publishers:
            delays.append(self._relay(queue, ready.pop(queue)))
        more = self._take_turns(ready, room)
        if ready:
            self._likely = next(iter(ready)) if len(ready) == 1 else None
        if ready.keys() & self._caps:
            backlog.low_water = math.inf  # Any job's end may make room in its own queue.
        else:
            backlog.low_water = low_water if ready else -1
        if more and len(backlog.unfinished) <= low_water:
            delays.append(0)
        elif ready and room:
            delays.append(0.01 * 2 ** min(self.misses, 8) if self.misses else 0.25)

    def _ready_names(self) -> dict[str, list[str]]:
        ours = {
            queue: [name for name in names if name in self._pipeline.jobs]
            for queue, names in claims.ready_names().items()
            if self._queues is None or queue in self._queues
        }
        ours = {queue: names for queue, names in ours.items() if names}
        if not ours and self._pipeline.idle:
            self.progress.made()  # Nothing is due, so nothing is owed.
        return ours

    def _take_turns(self, ready: dict[str, list[str]], room: int) -> bool:
        """Share the room among the queues. Returns whether one of them may have more."""
        held = Counter(e.claim.queue for e in list(self._backlog.unfinished)) if self._caps else {}
        self._line = [queue for queue in dict.fromkeys([*self._line, *ready]) if queue in ready]
        taken: list[list[JobExecution]] = []
        more = False
        try:
            for place, queue in enumerate(list(self._line)):
                share = min(
                    math.ceil(room / (len(ready) - place)),
                    max(self._slots, _MOST_LOCKED // len(ready[queue])),
                    self._caps[queue] - held.get(queue, 0) if queue in self._caps else room,
                )
                if share > 0:
                    self._line.remove(queue)
                    self._line.append(queue)
                    claimed = self._take(queue, ready[queue], share)
                    taken.append(self._pipeline.accept(claimed))
                    room, more = room - len(claimed), more or len(claimed) == share
                    self.misses = 0 if claimed else self.misses + 1
        finally:  # What was claimed must start, even if a later claim fails.
            self._offer([*filter(None, chain(*zip_longest(*taken)))])
        return more

    def _take(self, queue: str, names: list[str], most: int, *, to_run: bool = True) -> list[Claim]:
        try:
            claimed = claims.claim(self._pipeline.replica, queue, names, most, to_run=to_run)
        except claims.Blocked as blocked:
            self._note_starts()
            self._blocking |= blocked.ids
            if blocked.ids - self._passed:
                self.progress.failed(str(blocked))
            return []
        self.claimed += len(claimed)
        if claimed and self._blocking:
            self._passed, self._blocking = self._passed | self._blocking, set()
            self.progress.made()
        return claimed

    def _offer(self, executions: list[JobExecution]) -> None:
        if not executions:
            return
        self._note_starts()
        self._backlog.put(executions)
        # Only a start counts as progress, so this shows whatever keeps claimed jobs from starting.
        self.progress.failed("the slots do not start them")

    def _note_starts(self) -> None:
        if (started := self._pipeline.slots.started()) != self._started_seen:
            self._started_seen = started
            self.progress.made()

    def _relay(self, queue: str, names: list[str]) -> float:
        publisher = self._publishers[queue]
        if not (room := publisher.room()):
            return 0.1
        claimed = self._take(queue, names, room, to_run=False)
        publisher.put(self._pipeline.accept(claimed))
        return 0 if len(claimed) == room else 0.05

    def stalls(self, reachable_since: float) -> Iterator[str]:
        why = self.progress.lacking(reachable_since)
        if why and self._pipeline.slots.started() == self._started_seen:
            yield f"jobs are due and none starts: {why}"
