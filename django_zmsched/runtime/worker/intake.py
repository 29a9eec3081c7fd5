"""Decides how many jobs a crew claims, from which queues, and when.

It starts no thread, and reads neither the database nor a clock: callers tell it the time.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

#: A crew claims `AHEAD` seconds of work in advance at its measured pace, up to `MOST_AHEAD` jobs.
AHEAD, MOST_AHEAD = 0.1, 3000
#: From one claim to the next, the pace grows by this factor at most.
_QUICKEST_GROWTH = 8
#: With many queues, each one served gets at least this part of the jobs claimed ahead, and the rest
#: wait for a later turn. A statement for every few jobs would cost more than the jobs do.
_LEAST_SHARE = 0.3
#: Every queue gets a turn before the crew has run this many times the jobs that it claims ahead.
_LONGEST_ROUND = 6
#: Room for this many jobs is claimed in two halves, as they are as quick to run as to claim.
_HALVED_FROM = 1000


class Intake:
    """Paces one crew's claims. The slots call only `note_end` and `wants_turn`, without a lock."""

    def __init__(
        self, slots: int, caps: Mapping[str, int], now: float, *, claims_ahead: bool = True
    ) -> None:
        """Start with no pace. `caps` maps each queue that has its own `concurrency` to that."""
        self.caps, self._slots, self._most_ahead = caps, slots, MOST_AHEAD * claims_ahead
        #: Whether the last claim left no job that the crew could take.
        self.is_caught_up = False
        #: The last time at which `is_caught_up` was true.
        self.caught_up_at = -math.inf
        #: For each queue that has work, how many jobs fewer it has had than the one with the most.
        self._behind: dict[str, int] = {}
        #: How many claims in a row got nothing, because the ready rows were locked.
        self._misses = 0
        self._ahead = self._low_water = 0
        #: Whether ready jobs may be waiting in the table for the crew to have room.
        self._has_work_left = True
        #: False until `room` is first asked. A relay's receiver never asks, and hears of every end.
        self._is_pacing = False
        #: Whether a queue filled its share in this turn, and when to look again if none did.
        self._has_more, self._pause = False, math.inf
        #: How many quick jobs end in `AHEAD` seconds, as a moving average.
        self._pace, self._paced_at = 0.0, now
        #: Slots count quick jobs here with no lock. A lost count only makes a claim smaller.
        self._quick = self._quick_seen = 0
        self._last_end = self._offered_at = -math.inf
        self._offered = 0

    def note_end(self, began: float, ended: float) -> None:
        self._last_end = ended
        if ended - began < AHEAD:
            self._quick += 1

    def wants_turn(self, held: int) -> bool:
        """Whether the claimer should wake, now that the crew has only `held` unfinished jobs."""
        return not self._is_pacing or (self._has_work_left and held <= self._low_water)

    def note_offer(self, count: int, held: int, now: float) -> None:
        """Note that the crew gets `count` more jobs, beside the `held` ones that it still has."""
        # Slots that ran dry were waiting for a claim, so judge their pace by the last offer alone.
        if not held and self._last_end > self._offered_at:
            fits = self._offered * AHEAD / (self._last_end - self._offered_at)
            self._pace = max(self._pace, min(fits / 2, _QUICKEST_GROWTH * self._offered))
        self._offered, self._offered_at = count, now

    def note_overdue(self) -> None:
        """Forget the pace, since jobs have waited too long for a slot."""
        self._pace = self._offered = 0

    def room(self, held: Callable[[], int], now: float, resting: int = 0) -> int:
        """Return how many jobs to claim. Under load it waits until half of those ahead are gone.

        `held` counts the crew's unfinished jobs, and `resting` its slots that take no work.
        """
        self._ahead = min(self._pace_at(now), self._most_ahead)
        full = self._slots - resting + self._ahead
        # The marks are set before jobs are counted, so that one ending meanwhile wakes the claimer.
        self._low_water = full - 1 - self._ahead // 2
        self._has_work_left = self._is_pacing = True
        self._has_more, self._pause = False, math.inf
        count = held()
        room = max(0, full - count) if self.is_caught_up or count <= self._low_water else 0
        self.is_caught_up &= room > 0
        return room

    def _pace_at(self, now: float) -> int:
        periods, quick = max(now - self._paced_at, 1e-6) / AHEAD, self._quick
        kept = math.exp(-periods)
        self._pace = self._pace * kept + (quick - self._quick_seen) / periods * (1 - kept)
        self._paced_at, self._quick_seen = now, quick
        return int(self._pace)

    def note_arrivals(self, now: float, *, were_all: bool) -> None:
        """Note a claim of new jobs from all queues at once. `were_all` says that it left none."""
        self._note_caught_up(were_all, now)
        self._has_work_left = not were_all
        self._pause = 0.05  # Look again soon, since that claim may have skipped a locked job.

    def portions(self, room: int) -> Iterator[int]:
        """Yield the parts of the room, each to be shared out and offered before the next.

        With two halves, the database finds the second while the slots run the first.
        """
        yield (first := room // 2 if room >= _HALVED_FROM else room)
        if self._has_more and room > first:
            yield room - first

    def share_out(
        self,
        ready: Collection[str],
        room: int,
        held: Mapping[str, int],
        claim: Callable[[str, int], int],
        now: float,
    ) -> None:
        """Let the ready queues take turns at the room.

        `held` counts the unfinished jobs of the queues that have a cap. `claim` is given a queue
        and the most jobs to take from it, and returns how many it took.
        """
        self._has_work_left = bool(ready)
        behind = {q: self._behind.get(q, 0) for q in (*self._behind, *ready) if q in ready}
        line = sorted(behind, key=behind.__getitem__, reverse=True)
        least = math.ceil(self._ahead * min(_LEAST_SHARE, _LONGEST_ROUND / max(len(line), 1)))
        left, self._has_more = room, False
        for place, queue in enumerate(line):
            share = max(math.ceil(left / (len(line) - place)), min(left, least))
            if queue in self.caps:
                share = min(share, self.caps[queue] - held.get(queue, 0))
            if share > 0:
                taken = claim(queue, share)
                behind[queue] = behind.pop(queue) - taken  # The queue now goes last among equals.
                left, self._has_more = left - taken, self._has_more or taken == share
                self._misses = 0 if taken else self._misses + 1
        # A queue that had little to take may not save up for more than one full claim.
        foremost, most = min(behind.values(), default=0), self._slots + self._ahead
        self._behind = {queue: min(lag - foremost, most) for queue, lag in behind.items()}
        self._note_caught_up(room > 0 and not self._has_more, now)
        if ready and room:
            self._pause = 0.01 * 2 ** min(self._misses, 8) if self._misses else 0.25

    def pause(self, held: int) -> float:
        """Return how long the claimer may sleep after its turn, unless something wakes it."""
        return 0 if self._has_more and held <= self._low_water else self._pause

    def _note_caught_up(self, is_caught_up: bool, now: float) -> None:
        self.is_caught_up = is_caught_up
        if is_caught_up:
            self.caught_up_at = now
