"""Decides how many jobs to claim for one group of slots, from which queues, and when.

It starts no thread, and reads neither the database nor a clock: callers tell it the time.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

#: Besides one job for each slot, we claim in advance as many jobs as the slots should finish in
#: `AHEAD` seconds, but at most `MOST_AHEAD` jobs.
AHEAD, MOST_AHEAD = 0.1, 3000
#: From one claim to the next, the estimate of the slots' speed grows by this factor at most.
_QUICKEST_GROWTH = 8
#: When many queues have work, a queue whose turn it is gets at least this fraction of the jobs that
#: we claim in advance, and the other queues wait for a later claim. Equal shares would need a
#: statement for every few jobs, which would cost more than the jobs do.
_LEAST_SHARE = 0.3
#: With very many queues, each one's share is made smaller than `_LEAST_SHARE`, so that one turn for
#: every queue adds up to at most this many times the number of jobs claimed in advance.
_LONGEST_ROUND = 6
#: A claim of this many jobs or more is made in two halves, so that the first half can run while the
#: second is being claimed.
_HALVED_FROM = 1000


class Intake:
    """Decides how many jobs to claim, based on how quickly recent jobs have ended.

    The threads that run jobs call only `note_end` and `wants_turn`, which need no lock.
    """

    def __init__(
        self, slots: int, caps: Mapping[str, int], now: float, *, claims_ahead: bool = True
    ) -> None:
        """`caps` maps each queue that has a `concurrency` setting to that number."""
        self.caps, self._slots, self._most_ahead = caps, slots, MOST_AHEAD * claims_ahead
        #: Whether the last claim took every ready job that these slots can run.
        self.is_caught_up = False
        #: The last time at which `is_caught_up` was true.
        self.caught_up_at = -math.inf
        #: For each queue that has ready jobs, how many fewer jobs we have claimed from it than from
        #: the queue that we have claimed the most from.
        self._behind: dict[str, int] = {}
        #: How many claims in a row got nothing, because the ready rows were locked.
        self._misses = 0
        self._ahead = self._low_water = 0
        #: Whether the database may have more ready jobs, to be claimed when slots come free.
        self._has_work_left = True
        #: Whether `room()` has ever been called. If not, as in a relay receiver, `wants_turn` is
        #: always true, so the receiver's thread is woken after every job.
        self._is_pacing = False
        #: `_has_more` is whether some queue gave as many jobs as we asked for, and so may have
        #: more. `_pause` is how many seconds to sleep before the next claim otherwise.
        self._has_more, self._pause = False, math.inf
        #: A moving average of how many jobs end per `AHEAD` seconds. Jobs that run for longer than
        #: `AHEAD` seconds are not counted.
        self._pace, self._paced_at = 0.0, now
        #: Counts the jobs that ran for less than `AHEAD` seconds. Several threads add to it with no
        #: lock, since a lost update only makes the next claim a little smaller.
        self._quick = self._quick_seen = 0
        self._last_end = self._offered_at = -math.inf
        self._offered = 0

    def note_end(self, began: float, ended: float) -> None:
        self._last_end = ended
        if ended - began < AHEAD:
            self._quick += 1

    def wants_turn(self, held: int) -> bool:
        """Whether to wake the thread that claims jobs, now that `held` jobs are unfinished."""
        return not self._is_pacing or (self._has_work_left and held <= self._low_water)

    def note_offer(self, count: int, held: int, now: float) -> None:
        """Record that the slots are given `count` more jobs, while `held` are unfinished."""
        # If the slots ran out of jobs, their idle time makes the average speed too low. So also
        # estimate their speed from how quickly they finished the jobs that they last got.
        if not held and self._last_end > self._offered_at:
            fits = self._offered * AHEAD / (self._last_end - self._offered_at)
            self._pace = max(self._pace, min(fits / 2, _QUICKEST_GROWTH * self._offered))
        self._offered, self._offered_at = count, now

    def note_overdue(self) -> None:
        """Reset the speed estimate, since claimed jobs have waited too long for a slot."""
        self._pace = self._offered = 0

    def room(self, held: Callable[[], int], now: float, resting: int = 0) -> int:
        """Return how many jobs to claim now.

        While the database has a backlog, this is 0 until half of the jobs claimed in advance are
        gone, so that claims are few and large. `held()` returns the number of our unfinished jobs,
        and `resting` is the number of slots that are taking no work.
        """
        self._ahead = min(self._pace_at(now), self._most_ahead)
        full = self._slots - resting + self._ahead
        # Set the wake-up threshold before counting, so a job that ends meanwhile wakes the claimer.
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
        """Record that one statement claimed from all queues. `were_all` means it left no job."""
        self._note_caught_up(were_all, now)
        self._has_work_left = not were_all
        self._pause = 0.05  # Look again soon, since that claim may have skipped a locked job.

    def portions(self, room: int) -> Iterator[int]:
        """Yield the sizes of the claims that fetch `room` jobs: one, or two if `room` is large.

        With two, the slots can run the first half while the database finds the second.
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
        """Claim up to `room` jobs, divided fairly among the queues that have ready jobs.

        `held` counts the unfinished jobs of each queue with a concurrency cap. `claim` is given a
        queue and the most jobs to take from it, and returns how many it took.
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
                behind[queue] = behind.pop(queue) - taken  # Reinsert it, so it sorts last in a tie.
                left, self._has_more = left - taken, self._has_more or taken == share
                self._misses = 0 if taken else self._misses + 1
        # Cap how far a queue can fall behind, so that a quiet one cannot later take every claim.
        foremost, most = min(behind.values(), default=0), self._slots + self._ahead
        self._behind = {queue: min(lag - foremost, most) for queue, lag in behind.items()}
        self._note_caught_up(room > 0 and not self._has_more, now)
        if ready and room:
            self._pause = 0.01 * 2 ** min(self._misses, 8) if self._misses else 0.25

    def pause(self, held: int) -> float:
        """Return how many seconds the claimer may sleep, unless something wakes it."""
        return 0 if self._has_more and held <= self._low_water else self._pause

    def _note_caught_up(self, is_caught_up: bool, now: float) -> None:
        self.is_caught_up = is_caught_up
        if is_caught_up:
            self.caught_up_at = now
