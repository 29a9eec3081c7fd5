"""Notes how things stood when each instant came, and objects to a fate that this rules out."""

from dataclasses import dataclass

from ..reference.state import Broken
from .language import TOLERANCE


@dataclass
class Instant:
    at: int
    was_paused: bool
    #: Whether a job of the schedule was unfinished when it came.
    met_a_job: bool
    fate: str | None = None


def require(holds, breach):
    if not holds:
        raise Broken(breach)


class Model:
    def __init__(self, program, now):
        self.program, self.now, self.ends_at = program, now, program.ends_at
        self.overlap = program.overlap or ("wait" if program.catch_up == "all" else "skip")
        self.paused, self.unfinished, self.instants = False, 0, {}
        #: When the end was last moved. That may count as a new definition.
        self.moved_at = None

    def _between(self, after, until):
        step = 60 * self.program.minutes
        last = until if self.ends_at is None else min(until, self.ends_at)
        return range(max(self.program.starts_at, (after // step + 1) * step), last + 1, step)

    def _open(self):
        return [each for each in self.instants.values() if each.fate is None]

    def pass_time(self, seconds):
        for at in self._between(self.now, self.now + seconds):
            self.instants[at] = Instant(at, self.paused, bool(self.unfinished))
        self.now += seconds

    def _must_run(self, instant):
        if instant.met_a_job and self.overlap != "allow":
            return self.overlap == "wait"
        return self.program.catch_up == "all"

    def start_job(self):
        require(self.overlap == "allow" or not self.unfinished, "two jobs overlap")
        self.unfinished += 1

    def record(self, first, last, count, fate):
        covered = [each for at, each in self.instants.items() if first <= at <= last]
        require({first, last} <= self.instants.keys(), f"{first} or {last} is no instant")
        require(len(covered) == count, f"{count} are counted from {first} to {last}")
        for instant in covered:
            if instant.fate != "paused" or fate != "paused":  # The record of a pause grows.
                require(instant.fate is None, f"{instant} is also {fate}")
                require(self._allows(instant, fate), f"{instant} may not be {fate}")
                instant.fate = fate

    def _allows(self, instant, fate):
        catch_up, is_late = self.program.catch_up, self.now - instant.at > TOLERANCE
        if instant.was_paused or fate == "paused":
            return instant.was_paused and fate == "paused"
        if fate == "still-running":
            return self.overlap == "skip" and instant.met_a_job
        if fate == "missed":
            is_overtaken = instant.at < max(self.instants)
            is_given_up = catch_up == "none" and (is_late or self.moved_at == self.now)
            is_blocked = self.overlap == "skip" and self.unfinished and catch_up != "all"
            return not self._must_run(instant) and (is_overtaken or is_given_up or is_blocked)
        later = [each for each in self.instants.values() if each.at > instant.at]
        in_order = all(each.fate != "enqueued" for each in later)
        in_time = catch_up != "none" or self.overlap == "wait" or not is_late
        return in_order and in_time and not self.paused

    def rest(self, has_ended):
        """Check that a replica which has looked left nothing that it could have started."""
        is_free = not self.paused and (self.overlap == "allow" or not self.unfinished)
        require(not (is_free and self._open()), f"{self._open()} were left")
        is_over = not self._between(self.now, self.now + 86_400) and not self._open()
        require(has_ended == is_over, f"it says that it has {'' if has_ended else 'not '}ended")
