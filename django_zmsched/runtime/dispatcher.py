"""Decides what to claim: queues take turns, and no more than the slots can start soon."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import chain, zip_longest

from .. import conf
from ..context import Claim
from ..store import claims, wakeups
from .attempt import Attempt
from .backlog import Backlog
from .chores import Chores
from .isolation import Isolation
from .recorder import Recorder
from .relay import Relay

#: A claim locks as many rows of each name as it may take, so many names make it smaller.
_MOST_LOCKED = 6000
#: With more names than this, seeking each costs more than asking which have work.
_MOST_GUESSED = 100
#: While wake-ups keep coming, seconds between two looks at the chores.
_CHORES_EVERY = 0.02


class Dispatcher:
    def __init__(
        self,
        *,
        replica: str,
        lease: float,
        names: Collection[str],
        queues: Collection[str] | None,
        attempt: Callable[[Claim], Attempt],
        backlog: Backlog,
        recorder: Recorder,
        chores: Chores,
        relays: Mapping[str, Relay],
    ) -> None:
        self._replica, self._lease, self._names, self._queues = replica, lease, names, queues
        self._attempt, self._backlog, self._recorder = attempt, backlog, recorder
        self._chores, self._relays = chores, relays
        self._caps = {n: q.concurrency for n, q in conf.settings().queues.items() if q.concurrency}
        #: How many more jobs it may start before the process is recycled.
        self.budget: float = math.inf
        self.started = 0
        #: When the last turn began that found nothing to do and nothing held.
        self.idle_at = -math.inf
        self.turn = threading.Lock()
        #: Whether somebody has announced work since the last turn began.
        self.heard = False
        #: The queues that have work, in the order of their next turns.
        self._line: list[str] = []
        #: The queue that had work last, if it was the only one.
        self._likely: str | None = None
        self._isolation = Isolation(recorder, lease, lambda suspect: self._start([suspect]))
        self._chores_at = self._chores_due = -math.inf
        self._chores_found_work = False
        self._strays_at = time.monotonic()
        #: Claims in a row that got nothing, because the ready rows were locked.
        self._misses = 0

    def poll(self, *, eager: bool = True) -> float:
        """Unless `eager`, it claims nothing ahead and does the chores before every claim."""
        with self.turn:
            try:
                return self._poll(eager)
            except Exception:
                self._strays_at = -math.inf
                raise
            finally:
                if self._backlog.closed:
                    self.hand_back()

    def _poll(self, eager: bool) -> float:
        began, was_empty = time.monotonic(), not self._recorder.held
        heard, self.heard = self.heard, False
        if began - self._strays_at > self._lease / 3:
            self._recorder.return_strays()
            self._strays_at = began
        delays: list[float] = []
        # Before the claim if they are due, since they may bring a job that goes first.
        if chores_done := began >= self._chores_due or not eager:
            self._do_chores()
        self._backlog.shed_overdue()
        self._isolation.advance()
        claimed = self._claim_by_guess() if heard and was_empty else 0
        claimed += 0 if self._isolation else self._claim(self._backlog.ahead() * eager, delays)
        if not chores_done and not claimed:
            self._do_chores()
        elif heard and not chores_done:
            # Not at once, while the job that woke us is starting.
            soon = max(began + wakeups.QUIET, self._chores_at + _CHORES_EVERY)
            self._chores_due = min(self._chores_due, soon)
        delays.append(self._chores_due - time.monotonic())
        if heard:
            delays.append(wakeups.QUIET)
        delays.append(self._backlog.shed_overdue())
        if was_empty and not (claimed or self._recorder.held or self._chores_found_work):
            self.idle_at = began
        return min(delays)

    def _do_chores(self) -> None:
        delay = min(self._chores.do(), conf.settings().poll_interval)
        self._chores_at = time.monotonic()
        self._chores_due, self._chores_found_work = self._chores_at + delay, delay == 0

    def _claim_by_guess(self) -> int:
        """Start an idle worker's next job a round trip sooner, before asking what has work."""
        if self._line or not (self._likely and self.budget) or len(self._names) > _MOST_GUESSED:
            return 0
        # So that the next claim follows a look at every queue, and no guess starves another.
        self._line = [self._likely]
        claimed = claims.claim_unasked(self._replica, self._likely, list(self._names))
        self._start(self._accept(claimed))
        return len(claimed)

    def _claim(self, ahead: int, delays: list[float]) -> int:
        """Fill the backlog, once half of what it holds ahead is gone."""
        backlog, started = self._backlog, self.started
        full = backlog.slots + ahead
        # Set before the look at the room, so that a job which ends meanwhile wakes the loop.
        backlog.low_water = low_water = full - 1 - ahead // 2
        unfinished = len(backlog.unfinished)
        room = int(min(full - unfinished, self.budget)) if unfinished <= low_water else 0
        if not room and not self._relays:
            return 0
        lanes = self._lanes()
        relayed = sum(self._relay(q, lanes.pop(q), delays) for q in lanes.keys() & self._relays)
        more = self._take_turns(lanes, room)
        if lanes:
            self._likely = next(iter(lanes)) if len(lanes) == 1 else None
        if lanes.keys() & self._caps:
            backlog.low_water = math.inf  # Any job's end may make room in its own queue.
        else:
            backlog.low_water = low_water if lanes else -1
        if (more and len(backlog.unfinished) <= low_water) or self._isolation:
            delays.append(0)
        elif lanes and room:
            delays.append(0.01 * 2 ** min(self._misses, 8) if self._misses else 0.25)
        return relayed + self.started - started

    def _take_turns(self, lanes: dict[str, list[str]], room: int) -> bool:
        """Share the room among the queues. Returns whether one of them may have more."""
        held = Counter(a.claim.queue for a in list(self._backlog.unfinished) if self._caps)
        self._line = [queue for queue in dict.fromkeys([*self._line, *lanes]) if queue in lanes]
        taken: list[list[Attempt]] = []
        more = False
        try:
            for place, queue in enumerate(list(self._line)):
                share = min(
                    math.ceil(room / (len(lanes) - place)),
                    max(self._backlog.slots, _MOST_LOCKED // len(lanes[queue])),
                    self._caps[queue] - held[queue] if queue in self._caps else room,
                )
                if share > 0:
                    claimed = claims.claim(self._replica, queue, lanes[queue], share)
                    taken.append(self._accept(claimed))
                    room, more = room - len(claimed), more or len(claimed) == share
                    self._misses = 0 if claimed else self._misses + 1
                    self._line.remove(queue)
                    self._line.append(queue)
        finally:  # What was claimed must start, even if a later claim fails.
            self._start([*filter(None, chain(*zip_longest(*taken)))])
        return more

    def _lanes(self) -> dict[str, list[str]]:
        lanes = {
            queue: [name for name in names if name in self._names]
            for queue, names in claims.lanes().items()
            if self._queues is None or queue in self._queues
        }
        return {queue: names for queue, names in lanes.items() if names}

    def _accept(self, claimed: list[Claim]) -> list[Attempt]:
        """The attempts that can start beside others."""
        attempts = list(map(self._attempt, claimed))
        self._recorder.held.update(attempts)
        fit = []
        for attempt in attempts:
            if objection := attempt.objection():
                self._recorder.submit(attempt, objection)
            elif not (attempt.claim.crashes and self._isolation.takes(attempt)):
                fit.append(attempt)
        return fit

    def _start(self, attempts: list[Attempt]) -> None:
        self.started += len(attempts)
        self.budget -= len(attempts)
        self._backlog.put(attempts)

    def _relay(self, queue: str, names: list[str], delays: list[float]) -> int:
        relay = self._relays[queue]
        if not (room := relay.room()):
            delays.append(0.1)
            return 0
        claimed = claims.claim(self._replica, queue, names, room, to_run=False)
        relay.put(self._accept(claimed))
        delays.append(0 if len(claimed) == room else 0.05)
        return len(claimed)

    def awaits_results(self) -> bool:
        """Whether the results just written may let a suspect start, or complete a batch."""
        return bool(self._isolation or (self._chores.batches_open and not self._recorder.held))

    def hand_back(self) -> None:
        self._backlog.shed()
        self._isolation.hand_back()
