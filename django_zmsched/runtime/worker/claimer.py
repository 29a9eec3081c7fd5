"""Claims jobs from the database for one group of slots. `Intake` decides how many to claim."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import chain, zip_longest

from django.db.models import Q

from ... import conf
from ...execution.jobs import JobExecution
from ...store import db
from ...store.jobs import claims
from ...store.records import Claim, Entrant, Names, Wanted
from .crews import Crew
from .gathering import Gatherer
from .pipeline import Pipeline
from .publisher import Publisher
from .rounds import Round
from .turns import KEYLESS, Turns
from .watching import StartWatch


class Claimer:
    """Claims jobs, always in one thread. Other threads may only call `announce` and read fields."""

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
        #: How many jobs have been claimed, whatever became of them.
        self.claimed = 0
        #: The start time of the latest `poll` that had no jobs in progress and found none to claim.
        self.idle_at = -math.inf
        self.watch = StartWatch(crew.slots, pipeline.lease)
        self._announced = False
        self._wake_housekeeping = wake_housekeeping
        self._gatherer, self._round = Gatherer(pipeline.replica, crew.jobs), Round()
        self._bulk = self._gatherer.bulk.keys()
        self._single = [name for name in crew.jobs if name not in self._bulk]
        #: When the names that have ready jobs were last listed.
        self._listed_at = -math.inf
        self.turns = Turns(crew.jobs)
        self._has_fair_keys = any(spec.fair_by for spec in crew.jobs.values())

    def announce(self, only_ready: bool) -> None:
        """Wake the thread that claims jobs, because new jobs were enqueued.

        Unless all of them are ready to run, also wake housekeeping, which makes jobs ready.
        """
        self._announced = True
        self._pipeline.wants_more.set()
        if not only_ready:
            self._wake_housekeeping.set()

    def poll(self) -> float:
        began, claimed, was_idle = time.monotonic(), self.claimed, self._holds_nothing()
        announced, self._announced = self._announced, False
        delay, quarantine = conf.settings().poll_interval, self._pipeline.quarantine
        try:
            self._backlog.hand_back_overdue()
            quarantine.advance(min(each.intake.caught_up_at for each in self._pipeline.crews))
            if self._pipeline.writer.behind:
                delay = min(delay, 0.1)
            elif self._backlog.is_handing_back():
                delay = min(delay, 0.01)
            elif not quarantine.active:
                delay = min(delay, *self._claim(announced=announced))
        except BaseException:
            self._pipeline.suspect_strays()
            raise
        if quarantine.active or quarantine.suspects:
            delay = min(delay, 0.02)
        if was_idle and self.claimed == claimed:
            self.idle_at = began
        return min(delay, self._backlog.hand_back_overdue())

    def _holds_nothing(self) -> bool:
        return not any(each.unsent for each in self._publishers.values()) and self._pipeline.idle

    def _claim(self, *, announced: bool) -> Iterator[float]:
        """Claim as many jobs as the slots can take.

        Each value yielded is a limit on the seconds until the next poll. `poll` uses the smallest.
        """
        intake, paused_for = self._crew.intake, self._pipeline.children.paused_for()
        yield paused_for
        if self._crew.slots.resting:
            # A slot is pausing because it could not get a database connection. It will not wake us
            # when it resumes, so poll again soon.
            yield 0.25
        room = self._room()
        # `_claim_arrivals` is quicker than the general path below. But it would overtake jobs with
        # fair keys, and cannot leave out isolated jobs while no process may be started for them.
        is_plain = paused_for == math.inf and not self._has_fair_keys
        if announced and room and intake.is_caught_up and is_plain:
            room -= (arrived := self._claim_arrivals(room))
            has_others = intake.caps or self._publishers or self._may_have_missed(arrived)
            if intake.is_caught_up and not has_others:
                room = 0
        if self._round.serves(room):
            for queue in self._publishers:
                if names := self._ready_names(queue).get(queue):
                    yield self._relay(queue, names)
            if not (room := room - self._claim_in_turns(dict.fromkeys(self._round.queues), room)):
                yield intake.pause(len(self._backlog.unfinished))
                return
        if room or self._publishers:
            self._listed_at, self._gatherer.look_at = time.monotonic(), math.inf
            ready = self._ready_names()
            for queue in ready.keys() & self._publishers:
                yield self._relay(queue, ready.pop(queue))
            self._round.begin(ready)
            self._claim_in_turns(ready, room)
            yield max(0, self._gatherer.look_at - time.monotonic())
        yield intake.pause(len(self._backlog.unfinished))

    def _may_have_missed(self, arrived: int) -> bool:
        """Whether to look for what `_claim_arrivals` leaves out: bulk jobs, and fair keys."""
        since = time.monotonic() - self._listed_at
        if self._bulk:
            return not arrived or since > 0.05
        return since > conf.settings().poll_interval / 2  # Any enqueue may give a `fair_key`.

    def _room(self) -> int:
        held, resting = self._backlog.unfinished.__len__, len(self._crew.slots.resting)
        room = self._crew.intake.room(held, time.monotonic(), resting)
        return int(min(room, self._allowance()))

    def _allowance(self) -> float:
        """Return how many more jobs may be claimed without starting more than `max_jobs` in all."""
        if self._max_jobs == math.inf:
            return math.inf
        # Count the waiting jobs before the started ones. A job that starts in between is then
        # counted twice, which is safe. In the other order it would be missed.
        waiting = sum(not each.began for each in self._pipeline.unfinished())
        waiting += len(self._pipeline.quarantine.suspects)
        return max(0, self._max_jobs - waiting - self._pipeline.started())

    def _claim_arrivals(self, room: int) -> int:
        """Claim new jobs from all queues in one statement, and return how many jobs it claimed.

        This is used only when the previous claim left no ready job behind.
        """
        pipeline, crew = self._pipeline, self._crew
        wanted = Wanted(self._single, self._queues, but=[*crew.intake.caps, *self._publishers])
        claimed, were_all = claims.claim_arrivals(pipeline.replica, wanted, room)
        self._offer(self._accept(claimed))
        crew.intake.note_arrivals(time.monotonic(), were_all=were_all)
        return len(claimed)

    def _ready_names(self, only: str | None = None) -> dict[str, Names]:
        ours = {
            queue: names.only(partial(self._serves, queue))
            for queue, names in claims.ready_names(only).items()
            if self._queues is None or queue in self._queues
        }
        ours = {queue: names for queue, names in ours.items() if any(names)}
        self._has_fair_keys |= any(names.fair for names in ours.values())
        if not (ours or only) and self._pipeline.is_idle(self._crew):
            self.watch.note_nothing_due()
        return ours

    def _serves(self, queue: str, name: str) -> bool:
        is_relayed = queue in self._publishers and name in self._crew.jobs
        return is_relayed or self._pipeline.can_run(self._crew, name, queue)

    def _claim_in_turns(self, ready: Mapping[str, Names | None], room: int) -> int:
        """Claim from these queues, and return how much of `room` that has filled.

        `ready` has each queue's ready names, or None where they have yet to be listed.
        """
        intake, filled = self._crew.intake, 0
        taken: list[list[JobExecution]] = []

        def claim(queue: str, most: int) -> int:
            nonlocal filled
            names = ready[queue] or self._ready_names(queue).get(queue, Names([], []))
            taken.append(jobs := list[JobExecution]())
            count = self._claim_from(queue, names, most, jobs)
            self._round.note_turn(queue, has_more=count == most)
            filled += count
            return count

        for portion in intake.portions(room):
            jobs = self._pipeline.unfinished() if intake.caps else ()
            held = Counter(each.claim.queue for each in jobs)
            try:
                intake.share_out(ready, portion, held, claim, time.monotonic())
            finally:
                # What was claimed must be started, even if the claim from a later queue raised.
                self._offer([*filter(None, chain(*zip_longest(*taken)))])
                taken.clear()
        return filled

    def _claim_from(self, queue: str, names: Names, most: int, jobs: list[JobExecution]) -> int:
        """Claim work for up to `most` slots, add it to `jobs`, and return for how many it is."""
        if not names.fair:
            return self._claim_keyless(queue, names.plain, most, jobs)
        count = 0
        # Locked jobs are rare, and telling them from the others is dear. So that is a second try.
        for free in (False, True, True, True):
            chosen = self.turns.choose(queue, names, most - count, free=free)
            if chosen is None:  # A row is damaged, and only claims of single jobs find it.
                count += self._claim_keyless(queue, names.plain, (most - count) // 2, jobs)
                which = Q(queue=queue, name__in=names.fair)
                jobs += self._accept(claimed := self._take_singly(queue, which, most - count))
                return count + len(claimed)
            keyless, taken = self._claim_chosen(queue, names.plain, chosen, jobs)
            count += taken
            if taken == len(chosen):
                break
            if keyless < chosen.count(KEYLESS):  # The others may be items that wait for more.
                names = names._replace(plain=[])
        return count

    def _claim_chosen(
        self, queue: str, plain: list[str], chosen: list[Entrant], jobs: list[JobExecution]
    ) -> tuple[int, int]:
        """Add jobs in the order chosen. Returns how many were claimed: keyless, and in all."""
        ids, others = [id for _, _, id, _ in chosen if id], list[JobExecution]()
        fair: dict[str, JobExecution] = {}
        try:
            keyless = self._claim_keyless(queue, plain, len(chosen) - len(ids), others)
            replica, to_run = self._pipeline.replica, queue not in self._publishers
            if (claimed := claims.claim_chosen(replica, ids, to_run=to_run) if ids else []) is None:
                claimed = self._take_singly(queue, Q(pk__in=ids[: db.BATCH]), len(ids))
            fair = {each.claim.id: each for each in self._accept(claimed)}
        finally:
            rest = iter(others)
            jobs += filter(
                None, (fair.get(id) if id else next(rest, None) for _, _, id, _ in chosen)
            )
        return keyless, keyless + len(claimed)

    def _claim_keyless(
        self, queue: str, names: list[str], most: int, jobs: list[JobExecution]
    ) -> int:
        count, to_run = 0, queue not in self._publishers
        if most and to_run and not self._bulk.isdisjoint(names):
            calls, names = self._gatherer.claim(queue, names, most)
            for items in calls:
                self._note_claim(items)
                jobs += self._pipeline.accept_together(self._crew, items)
            count = len(calls)
        if names and count < most:
            jobs += self._accept(
                claimed := self._take(claims.claim, queue, names, most - count, to_run=to_run)
            )
            count += len(claimed)
        return count

    def _relay(self, queue: str, names: Names) -> float:
        publisher, jobs = self._publishers[queue], list[JobExecution]()
        if not (room := publisher.room()):
            return 0.1
        try:
            return 0 if self._claim_from(queue, names, room, jobs) == room else 0.05
        finally:
            publisher.put(jobs)

    def _take_singly(self, queue: str, which: Q, most: int) -> list[Claim]:
        return self._take(claims.claim_singly, which, most, to_run=queue not in self._publishers)

    def _take(self, claim: Callable[..., list[Claim]], *what: object, to_run: bool) -> list[Claim]:
        try:
            return claim(self._pipeline.replica, *what, to_run=to_run)
        except claims.Blocked as blocked:
            self.watch.note_blocked(blocked)
            return []

    def _accept(self, claimed: list[Claim]) -> list[JobExecution]:
        self._note_claim(claimed)
        return self._pipeline.accept(self._crew, claimed)

    def _note_claim(self, claimed: list[Claim]) -> None:
        if claimed:
            self.claimed += len(claimed)
            self.watch.note_claim()

    def _offer(self, jobs: list[JobExecution]) -> None:
        if jobs:
            self.watch.note_offer()
            self._crew.offer(jobs)
