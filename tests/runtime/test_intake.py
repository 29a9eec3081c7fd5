"""How many jobs are claimed and when, on a simulated crew that has no thread and no database."""

import math
from collections import Counter, deque

import pytest

from django_zmsched.runtime.worker.intake import Intake

POLL = 1.0


class Crew:
    """Slots, a backlog and a claimer, on a clock that jumps from one event to the next."""

    def __init__(self, slots, seconds, caps=None, **ready):
        self.intake, self.slots, self.seconds = Intake(slots, caps or {}, 0), slots, seconds
        self.ready, self.locked = Counter(ready), set()
        self.now = self.turn_at = 0.0
        self.waiting, self.running = deque(), []
        self.claims, self.started, self.turns = [], [], 0
        self.longest_wait = self.idle_slot_seconds = 0.0
        self.most_held = Counter()

    def held(self):
        return Counter(queue for *_, queue in (*self.waiting, *self.running))

    def count(self):
        return len(self.waiting) + len(self.running)

    def turn(self):
        self.turns += 1
        if room := self.intake.room(self.count, self.now):
            taken = []

            def claim(queue, most):
                count = 0 if queue in self.locked else min(most, self.ready[queue])
                self.ready[queue] -= count
                self.claims.append(count), taken.extend([(self.now, queue)] * count)
                return count

            ready = [*+self.ready]
            for portion in self.intake.portions(room):
                self.intake.share_out(ready, portion, self.held(), claim, self.now)
                if taken:
                    self.intake.note_offer(len(taken), self.count(), self.now)
                self.waiting += taken
                taken.clear()
            self.most_held |= self.held()
        self.turn_at = self.now + min(POLL, self.intake.pause(self.count()))

    def run(self, until=math.inf):
        while self.now < until and (+self.ready or self.count()):
            if self.turn_at <= self.now:
                self.turn()
            while self.waiting and len(self.running) < self.slots:
                offered_at, queue = self.waiting.popleft()
                self.longest_wait = max(self.longest_wait, self.now - offered_at)
                self.running.append((self.now + self.seconds, queue)), self.started.append(queue)
            following = min([self.turn_at, *(end for end, _ in self.running)])
            if +self.ready:
                self.idle_slot_seconds += (self.slots - len(self.running)) * (following - self.now)
            self.now = following
            for each in [each for each in self.running if each[0] <= self.now]:
                self.running.remove(each)
                self.intake.note_end(self.now - self.seconds, self.now)
                if self.intake.wants_turn(self.count()):
                    self.turn_at = self.now
        return self


@pytest.mark.parametrize("seconds", [0.2, 5, 600])
def test_slow_jobs_are_claimed_only_for_a_free_slot_and_at_once(seconds):
    crew = Crew(8, seconds, default=50).run()
    assert (crew.most_held["default"], crew.longest_wait, crew.idle_slot_seconds) == (8, 0, 0)


@pytest.mark.parametrize("seconds", [0.0005, 0.005])
def test_quick_jobs_are_claimed_in_bulk_and_wait_about_a_tenth_of_a_second(seconds):
    crew = Crew(8, seconds, default=20_000).run()
    assert len(crew.started) == 20_000 and len(crew.claims) < 20_000 / 50
    assert crew.longest_wait < 0.12 and crew.idle_slot_seconds == 0


def test_at_most_three_thousand_are_claimed_ahead_and_then_in_halves():
    crew = Crew(8, 0.00001, default=60_000).run()
    assert crew.most_held["default"] == 3008 and max(crew.claims) <= 1504


def test_once_jobs_were_overdue_it_claims_for_the_free_slots_alone():
    crew = Crew(8, 0.001, default=20_000).run(until=1)
    assert crew.count() > 100
    crew.turn(), crew.waiting.clear(), crew.running.clear(), crew.intake.note_overdue()
    crew.turn()
    assert crew.count() == 8


@pytest.mark.parametrize("seconds", [0.001, 1])
def test_queues_get_equal_shares_whatever_their_backlogs(seconds):
    crew = Crew(4, seconds, big=30_000, middle=9000, small=3000).run(until=750 * seconds)
    shares = Counter(crew.started)
    assert len(shares) == 3 and max(shares.values()) < 1.25 * min(shares.values())


def test_a_queue_that_was_held_up_for_long_does_not_then_take_all_turns():
    crew = Crew(1, 1, held=50, other=200)
    crew.locked.add("held"), crew.run(until=50), crew.locked.clear(), crew.started.clear()
    assert 4 <= crew.run(until=65).started[:10].count("other") <= 5


def test_a_slot_serves_more_queues_than_there_are_slots_in_turn():
    assert Crew(1, 1, a=2, b=2, c=2).run().started == [*"abcabc"]


def test_many_queues_are_not_claimed_from_in_crumbs():
    crew = Crew(8, 0.0005, **{f"q{n}": 2000 for n in range(20)}).run(until=2)
    assert len(set(crew.started)) == 20 and sum(crew.claims) > 100 * len(crew.claims)


def test_a_queue_keeps_to_its_cap_loses_no_time_by_it_and_holds_up_no_other():
    crew = Crew(8, 0.001, {"capped": 2}, capped=200).run()
    assert crew.most_held["capped"] == 2 and crew.now == pytest.approx(0.1)
    crew = Crew(8, 1, {"capped": 2}, capped=200, free=60).run(until=10)
    assert crew.most_held["capped"] == 2 and not crew.ready["free"]


def test_locked_jobs_are_tried_again_soon_and_then_ever_less_often():
    crew = Crew(8, 1, default=1)
    crew.locked.add("default")
    assert crew.run(until=0.1).turns >= 3 and crew.run(until=60).turns < 75
    crew.locked.clear()
    assert crew.run().now <= 61 + 2 * POLL


def test_with_nothing_ready_no_end_wakes_the_claimer():
    crew = Crew(8, 0.3, default=8)
    crew.turn(), crew.run(until=0.1)
    crew.running.pop(), crew.turn()
    assert crew.intake.is_caught_up and crew.intake.pause(7) == math.inf
    assert not crew.intake.wants_turn(0)


def test_a_resting_slot_is_not_claimed_for():
    assert Intake(8, {}, 0).room(lambda: 3, 0, resting=2) == 3


def test_a_crew_that_must_not_claim_ahead_does_not():
    intake = Intake(1, {}, 0, claims_ahead=False)
    for n in range(1000):
        intake.note_end(n / 1e4, (n + 1) / 1e4)
    assert intake.room(lambda: 0, 0.1) == 1
