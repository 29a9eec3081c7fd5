"""Decides what to claim: queues take turns, and no more than the slots can start soon."""

import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, zip_longest
from typing import NamedTuple
from uuid import UUID

from ... import conf
from ...common.progress import Progress
from ...execution.jobs import JobExecution
from ...store.jobs import claims
from ...store.records import Claim
from .backlog import AHEAD
from .crews import Crew
from .pipeline import Pipeline
from .publisher import Publisher

#: With many queues, each still gets this part of what is claimed ahead, and the others wait for a
#: later turn. A statement for every few jobs would cost more than the jobs do.
_LEAST_SHARE = 0.3
#: But all have had a turn before this many times what is claimed ahead has run.
_LONGEST_ROUND = 6
#: With this many claimed ahead, jobs are about as quick to run as to claim, so claims overlap them.
_OVERLAP_FROM = 500
#: For so many seconds, a look at what is ready is good for a claim.
_FRESH = 0.03


class _HeadStart(NamedTuple):
    """Lets the next claim go out at once, so that the database works while the slots do."""

    ready: dict[str, list[str]] = {}
    looked_at: float = -math.inf
    #: How many jobs will end while that claim is under way, if it takes as long as the last.
    ending: int = 0


class Claimer:
    """Claims for one crew, in the claiming thread. Other threads only `announce` and read."""

    def __init__(
        self,
        pipeline: Pipeline,
        crew: Crew,
        wake_housekeeping: threading.Event,
        queues: Collection[str] | None,
        publishers: Mapping[str, Publisher],
        max_jobs: float = math.inf,
    ) -> None:
        self._pipeline, self._crew, self._backlog = pipeline, crew, crew.backlog
        self._queues, self._publishers, self._max_jobs = queues, publishers, max_jobs
        self._caps = {n: q.concurrency for n, q in conf.settings().queues.items() if q.concurrency}
        #: How many jobs it has claimed, whatever became of them.
        self.claimed = 0
        #: When the last turn began that held nothing and found nothing.
        self.idle_at = -math.inf
        #: Claims in a row that got nothing, because the ready rows were locked.
        self.misses = 0
        self.progress = Progress(pipeline.lease)
        self._announced = False
        self._wake_housekeeping = wake_housekeeping
        #: The queues that have work, in the order of their next turns.
        self._line: list[str] = []
        #: Whether the last look left no job that we could take.
        self._caught_up = False
        #: Jobs that could not be claimed, and that others have got past since.
        self._passed: set[UUID] = set()
        self._blocking: set[UUID] = set()
        self._started_seen = 0
        self._head_start = _HeadStart()

    def announce(self, only_ready: bool) -> None:
        """Somebody says that there may be work."""
        self._announced = True
        self._pipeline.wants_more.set()
        if not only_ready:
            self._wake_housekeeping.set()

    def poll(self, *, ahead: bool = True) -> float:
        began, claimed, was_idle = time.monotonic(), self.claimed, self._holds_nothing()
        announced, self._announced = self._announced, False
        delays = [conf.settings().poll_interval]
        quarantine = self._pipeline.quarantine
        try:
            self._backlog.hand_back_overdue()
            quarantine.advance(min(each.ran_dry_at for each in self._pipeline.crews))
            if self._pipeline.writer.behind:
                delays.append(0.1)
            elif self._backlog.is_handing_back():
                delays.append(0.01)
            elif not quarantine.active:
                self._claim(self._backlog.ahead() if ahead else 0, delays, announced=announced)
        except BaseException:
            self._pipeline.suspect_strays()
            raise
        if quarantine.active or quarantine.suspects:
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
        waiting = sum(not each.began for each in self._pipeline.unfinished())
        waiting += len(self._pipeline.quarantine.suspects)
        return max(0, self._max_jobs - waiting - self._pipeline.started())

    def _claim(self, ahead: int, delays: list[float], *, announced: bool) -> None:
        """Fill the backlog, once half of what it holds ahead is gone."""
        if resting := len(self._crew.slots.resting):
            delays.append(0.25)  # Nothing wakes us when a slot has rested.
        backlog, full = self._backlog, self._crew.size - resting + ahead
        was_caught_up, self._caught_up = self._caught_up, False
        # While no child can be started, isolated jobs are left, so we have to ask what is ready.
        delays.append(paused_for := self._pipeline.children.paused_for())
        if announced and was_caught_up and paused_for == math.inf and (room := self._room(full)):
            self._claim_arrivals(room)
            if self._caught_up and not (self._caps or self._publishers):
                backlog.low_water = -1
                delays.append(0.05)  # It cannot tell whether it passed over a locked job.
                return
        ending = min(self._head_start.ending, ahead)
        # Set before the look at the room, so that a job which ends meanwhile wakes the loop.
        backlog.low_water = low_water = full + ending - 1 - ahead // 2
        room = min(self._room(full + ending), full) if len(backlog.unfinished) <= low_water else 0
        if announced:  # That work may have come after the early look.
            self._head_start = _HeadStart(ending=ending)
        if not room and not self._publishers:
            return
        (ready, looked_at, _), self._head_start = self._head_start, _HeadStart()
        if not ready or time.monotonic() - looked_at > _FRESH:
            ready = self._ready_names()
        for queue in ready.keys() & self._publishers:
            delays.append(self._relay(queue, ready.pop(queue)))
        more = self._take_turns(ready, room, ahead)
        self._note_rest(caught_up=bool(room) and not more)
        if ready.keys() & self._caps:
            backlog.low_water = math.inf  # Any job's end may make room in its own queue.
        else:
            backlog.low_water = low_water if ready else -1
        if more and len(backlog.unfinished) <= low_water:
            delays.append(0)
        elif ready and room:
            delays.append(0.01 * 2 ** min(self.misses, 8) if self.misses else 0.25)

    def _room(self, full: int) -> int:
        return int(max(0, min(full - len(self._backlog.unfinished), self._allowance())))

    def _claim_arrivals(self, room: int) -> None:
        """In one statement. If they are many, the queues take turns for the rest."""
        pipeline, apart = self._pipeline, [*self._caps, *self._publishers]
        claimed, were_all = claims.claim_arrivals(
            pipeline.replica, self._queues, apart, self._crew.jobs, room
        )
        self._note_rest(caught_up=were_all)
        self._count(claimed)
        self._offer(pipeline.accept(self._crew, claimed))

    def _note_rest(self, *, caught_up: bool) -> None:
        self._caught_up = caught_up
        if caught_up:
            self._crew.ran_dry_at = time.monotonic()

    def _ready_names(self) -> dict[str, list[str]]:
        ours = {
            queue: [
                name
                for name in names
                if self._relays(queue, name) or self._pipeline.can_run(self._crew, name, queue)
            ]
            for queue, names in claims.ready_names().items()
            if self._queues is None or queue in self._queues
        }
        ours = {queue: names for queue, names in ours.items() if names}
        if not ours and self._pipeline.is_idle(self._crew):
            self.progress.made()  # Nothing is due, so nothing is owed.
        return ours

    def _relays(self, queue: str, name: str) -> bool:
        return queue in self._publishers and name in self._crew.jobs

    def _take_turns(self, ready: dict[str, list[str]], room: int, ahead: int) -> bool:
        """Share the room among the queues. Returns whether one of them may have more."""
        held = Counter(e.claim.queue for e in self._pipeline.unfinished()) if self._caps else {}
        line = [queue for queue in dict.fromkeys([*self._line, *ready]) if queue in ready]
        self._line = line[:]
        least = math.ceil(ahead * min(_LEAST_SHARE, _LONGEST_ROUND / max(len(line), 1)))
        taken: list[list[JobExecution]] = []
        began, more = time.monotonic(), False
        try:
            for place, queue in enumerate(line):
                share = min(
                    max(math.ceil(room / (len(line) - place)), min(room, least)),
                    self._caps[queue] - held.get(queue, 0) if queue in self._caps else room,
                )
                if share > 0:
                    self._line.remove(queue)
                    self._line.append(queue)
                    claimed = self._take(queue, ready[queue], share)
                    taken.append(self._pipeline.accept(self._crew, claimed))
                    room, more = room - len(claimed), more or len(claimed) == share
                    self.misses = 0 if claimed else self.misses + 1
            if more and ahead >= _OVERLAP_FROM:
                # Once the slots run, each round trip ends in a long wait for the interpreter.
                ending = int(ahead * (time.monotonic() - began) / AHEAD)
                self._head_start = _HeadStart(self._ready_names(), time.monotonic(), ending)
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
        self._count(claimed)
        return claimed

    def _count(self, claimed: list[Claim]) -> None:
        self.claimed += len(claimed)
        if claimed and self._blocking:
            self._passed, self._blocking = self._passed | self._blocking, set()
            self.progress.made()

    def _offer(self, executions: list[JobExecution]) -> None:
        if not executions:
            return
        self._note_starts()
        self._backlog.put(executions)
        # Only a start counts as progress, so this shows whatever keeps claimed jobs from starting.
        self.progress.failed("the slots do not start them")

    def _note_starts(self) -> None:
        if (started := self._crew.slots.started()) != self._started_seen:
            self._started_seen = started
            self.progress.made()

    def _relay(self, queue: str, names: list[str]) -> float:
        publisher = self._publishers[queue]
        if not (room := publisher.room()):
            return 0.1
        claimed = self._take(queue, names, room, to_run=False)
        publisher.put(self._pipeline.accept(self._crew, claimed))
        return 0 if len(claimed) == room else 0.05

    def stalls(self, reachable_since: float) -> Iterator[str]:
        why = self.progress.lacking(reachable_since)
        if why and self._crew.slots.started() == self._started_seen:
            yield f"jobs are due and none starts: {why}"
