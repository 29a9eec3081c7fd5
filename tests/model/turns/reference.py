"""What turns and limits promise, written from the manual. It is told of each job that starts."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ..reference.state import require
from .language import KINDS, LIMITS, PAGED


@dataclass(eq=False)
class Job:
    number: int
    kind: str
    tenant: str
    fair_key: str | None
    priority: int
    due: float
    state: str = "waiting"

    @property
    def keys(self):
        return [(name, self.tenant * LIMITS[name][0]) for name in KINDS[self.kind]]

    @property
    def way(self):
        """Jobs with the same limits, and the same keys of those that they may share."""
        return (*self.keys, *[PAGED] * (self.kind == PAGED))

    def __repr__(self):
        return f"{self.kind} #{self.number} of {self.tenant}"


class Model:
    def __init__(self, slots):
        self.slots, self.now, self.jobs = slots, 0, []
        self._sizes, self._starts = {}, defaultdict(list)
        #: For each priority and fair key that waits: how many turns each other key has had since.
        self._passed = defaultdict(Counter)
        #: How many jobs may have been let through a key before it was made smaller.
        self._allowed_before = Counter()
        #: For each key: when the jobs that it had or may have let through ended.
        self._ended_at = defaultdict(list)

    def those(self, state):
        return [job for job in self.jobs if job.state == state]

    def due(self):
        return [job for job in self.those("waiting") if job.due <= self.now]

    def size(self, key):
        return self._sizes.get(key) or LIMITS[key[0]][1] or float("inf")

    def resize(self, limit, tenant, running):
        key = limit, tenant * LIMITS[limit][0]
        self._allowed_before[key] = max(self._allowed_before[key], self.size(key))
        self._sizes[key] = running

    def start(self, job):
        require(job in self.due(), f"{job} started while it was {job.state}, or not due")
        for key in job.keys:
            size = max(self.size(key), self._allowed_before[key])
            require(self._running(key) < size, f"{job} started, and {key} was full")
            recent = [at for at in self._starts[key] if at > self.now - 60]
            require(len(recent) < (LIMITS[key[0]][2] or float("inf")), f"{key}'s rate was passed")
            self._starts[key].append(self.now)
        # Under a limit, a job that was let through earlier may still be waiting for a slot.
        if not job.keys or self.slots > 20:
            self._check_order(job)
        # It was that key's turn for a slot.
        self._passed.pop(((job.priority,), job.fair_key), None)
        job.state = "running"

    def _running(self, key):
        return sum(key in job.keys for job in self.those("running"))

    def _check_order(self, job):
        rivals = [each for each in self.due() if each.way == job.way and each is not job]
        higher = [each for each in rivals if each.priority > job.priority]
        require(not higher, f"{job} started before {higher[:1]}, of a higher priority")
        level = [each for each in rivals if each.priority == job.priority]
        own = [each for each in level if each.fair_key == job.fair_key]
        earlier = [each for each in own if (each.due, each.number) < (job.due, job.number)]
        if job.kind == PAGED:  # Its lines are in the order due to the second.
            earlier = [each for each in earlier if int(each.due) < int(job.due)]
        require(not earlier, f"{job} overtook {earlier[:1]}, of its own key")
        if job.kind == "own":  # One tenant's jobs alone get the room of its limit in the order due.
            return
        where = job.priority, *job.way
        self._passed.pop((where, job.fair_key), None)
        for key in {each.fair_key for each in level} - {job.fair_key}:
            turns = self._passed[where, key]
            turns[job.fair_key] += 1
            # Jobs that a limit lets through together start in the queue's order, and not in its.
            most = 2 if job.keys else 1
            require(turns[job.fair_key] <= most, f"{job.fair_key} had turns while {key} waited")

    def rest(self):
        """No more jobs start by themselves."""
        waiting = {((job.priority, *job.way), job.fair_key) for job in self.due()}
        self._passed = defaultdict(Counter, {k: v for k, v in self._passed.items() if k in waiting})
        if len(self.those("running")) < self.slots:
            idle = [job for job in self.due() if all(map(self._has_room, job.keys))]
            require(not idle, f"a slot idles, and {idle[:1]} has room")
            self._allowed_before.clear()

    def _has_room(self, key):
        # At the latest, a start counts from its job's end. So may a job that was cancelled.
        running, ended = self._running(key), sum(at >= self.now - 62 for at in self._ended_at[key])
        return running < self.size(key) and running + ended < (LIMITS[key[0]][2] or float("inf"))

    def end(self, job, state):
        job.state = state
        for key in job.keys:
            self._ended_at[key].append(self.now)
