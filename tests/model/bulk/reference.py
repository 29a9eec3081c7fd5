"""What bulk jobs and `keep` promise. It knows nothing of the product or of Django.

It is told each move that the product made, and raises `Broken` if that move was not allowed.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from ..reference.queue import RETENTION
from ..reference.state import require
from . import language as the

#: After so many crashes in a row an item runs alone, and after so many it is dead.
ALONE, CRASHED = 2, 4


@dataclass(eq=False)
class Job:
    n: int
    #: Of two jobs that are due at the same time, the one that was made first is first in line.
    serial: int
    #: It is None for a parent.
    item: the.Item | None = None
    due: int = 0
    owner: "Job | None" = None
    state: str = "pending"
    reason: str = ""
    finished_at: int | None = None
    attempts: int = 0
    crashes: int = 0
    #: The largest call that it may be in, since one of its calls has failed.
    most: float = math.inf

    # These are a parent's.
    plan: the.Parent | None = None
    children: list = field(default_factory=list)
    answered_at: int | None = None

    @property
    def finished(self):
        return self.finished_at is not None

    @property
    def result(self):
        return the.result_for(self.item.n) if self.item and self.state == "done" else None


@dataclass
class Batch:
    members: list
    #: A batch may close at any moment when all its members have ended, even if one then comes back.
    callbacks_allowed: set = field(default_factory=set)
    has_called: bool = False


class Model:
    def __init__(self, program):
        self.declared, self.now = program.job, 0
        self.jobs, self.batches, self.effects = {}, {}, Counter()
        self._keys, self._serials = {}, count()
        #: The jobs of the call that is under way.
        self._call = []

    # What the operator does.

    def act(self, action, answer):
        expected = self._act(action)
        require(answer == expected, f"{action} answered {answer}, and not {expected}")
        self._note_batches()

    def _act(self, action):
        match action:
            case the.Pass():
                self.now += action.seconds
            case the.Mend():
                pass
            case the.Enqueue():
                job = self._enqueue(action.item)
                if action.replace and job.n != action.item.n and job.state != "done":
                    job.item, job.owner = action.item, None
                    self._start_over(job, action.item.delay)
                return job.n == action.item.n
            case the.Parent():
                self.jobs[action.n] = Job(action.n, next(self._serials), plan=action)
            case the.Batch():
                self.batches[action.n] = Batch([self._enqueue(each) for each in action.items])
            case the.Prune():
                return self._prune()
            case _ if action.n in self.jobs:
                return self._change(self.jobs[action.n], action)
        return None

    def _enqueue(self, item, parent=None):
        job = self._keys.get(item.key)
        if job and job.n in self.jobs and not (job.finished and self.now >= self._key_ends(job)):
            job.owner = job.owner if job.finished else None
            return job
        job = Job(item.n, next(self._serials), item, self.now + item.delay, parent)
        self.jobs[job.n] = job
        if item.key:
            self._keys[item.key] = job
        return job

    def _key_ends(self, job):
        return job.finished_at + (self.declared.dedupe_for if job.item and job.item.key else 0)

    def _change(self, job, action):
        match action:
            case the.Cancel() if not job.finished:
                own = [each for each in job.children if each.owner is job and not each.finished]
                for each in (job, *own):
                    self._finish(each, "cancelled")
            case the.Move() if not job.finished:
                self._start_over(job, action.seconds)
            case the.Replay() if job.state == "dead":
                self._start_over(job, 0)
            case _:
                return False
        return True

    def _start_over(self, job, delay):
        job.state, job.reason, job.finished_at, job.due = "pending", "", None, self.now + delay
        job.attempts, job.crashes, job.most = 0, 0, math.inf

    def _finish(self, job, state, reason=""):
        job.state, job.reason, job.finished_at = state, reason, self.now

    # Pruning.

    def _prune(self):
        """Remove what has to go, and return its numbers. A parent that goes frees its children."""
        gone = []
        while more := [n for n, job in self.jobs.items() if self._is_spare(job)]:
            gone += [self.jobs.pop(n).n for n in more]
        return sorted(gone)

    def _is_spare(self, job):
        if not job.finished:
            return False
        keep = self.declared.keep
        kept = keep if job.state == "done" and keep is not None else RETENTION[job.state]
        return (
            self.now >= max(job.finished_at + kept, self._key_ends(job))
            and all(each.state == "done" for each in self.jobs.values() if job in each.children)
            and all(each.has_called for each in self.batches.values() if job in each.members)
        )

    # Calls.

    def _line(self):
        """Return the items that are due, in line order."""
        due = [j for j in self.jobs.values() if j.item and j.state == "pending"]
        due = [job for job in due if job.due <= self.now]
        return sorted(due, key=lambda job: (-job.item.priority, job.due, job.serial))

    def _group(self, job):
        return job.item.group * self.declared.is_grouped, job.item.tenant

    def _most(self, job):
        return 1 if job.crashes >= ALONE else min(self.declared.size, job.most)

    def _peers(self, job):
        """Return the due items that have this one's group, and its bound on the size of a call."""
        kind = self._group(job), self._most(job)
        return [each for each in self._line() if (self._group(each), self._most(each)) == kind]

    def _has_waited(self, job):
        return self.now >= job.due + self.declared.wait

    def begin(self, entries):
        """Each entry has a job's number, the number of the item that it holds, and its attempt."""
        line = self._line()
        for n, item, attempt in entries:
            require((job := self.jobs.get(n)) in line, f"item {n} ran, and was not due")
            require(job.crashes < CRASHED, f"item {n} ran after {CRASHED} crashes")
            require(item == job.item.n, f"job {n} ran with item {item}, and not {job.item.n}")
            require(attempt == job.attempts + 1, f"item {n} ran as attempt {attempt}")
        call = [self.jobs[n] for n, *_ in entries]
        most = min(map(self._most, call))
        require(len(call) <= most, f"a call had {len(call)} items, where {most} is the most")
        require(len({*map(self._group, call)}) == 1, "a call mixed groups")
        is_due = len(call) == most or any(map(self._has_waited, call))
        require(is_due, "a call began before it was full or had waited")
        first = self._peers(call[0])[:most]
        require(call == first, f"a call did not have the first in line, {[j.n for j in first]}")
        self._call = call
        for job in call:
            job.state = "running"

    def _still_held(self):
        return [job for job in self._call if job.state == "running"]

    def lose(self):
        """A crash spends no attempt, and each item keeps its place in line."""
        for job in self._still_held():
            job.state, job.crashes = "pending", job.crashes + 1

    def die_of_crashes(self, n):
        job = self.jobs[n]
        require(job.crashes >= CRASHED, f"item {n} is dead after {job.crashes} crashes")
        self._finish(job, "dead", "crashed")
        self._note_batches()

    def write(self, numbers):
        """The handler has written these items' effects. An atomic one's wait for its commit."""
        if not self.declared.atomic:
            self.effects.update(numbers)

    def raise_(self, gives_up):
        for job in self._still_held():
            if len(self._call) == 1:
                self._fail(job, gives_up)
            else:
                self._halve(job)
                job.due = self.now + the.BACKOFF
        self._note_batches()

    def return_(self, failures):
        """By item, `failures` says whether the exception that is its entry gives up."""
        held = self._still_held()
        for job in held:
            if self.declared.atomic and held != self._call:
                self._halve(job)
            elif job.item.n in failures:
                self._fail(job, failures[job.item.n])
            else:
                job.attempts += 1
                self._finish(job, "done")
                self.effects.update([job.item.n] * self.declared.atomic)
        self._note_batches()

    def _halve(self, job):
        job.state, job.crashes, job.most = "pending", 0, math.ceil(len(self._call) / 2)

    def _fail(self, job, gives_up):
        job.attempts, job.crashes = job.attempts + 1, 0
        if gives_up or job.attempts == self.declared.attempts:
            self._finish(job, "dead", "gave-up" if gives_up else "attempts-exhausted")
        else:
            job.state, job.due = "pending", self.now + the.BACKOFF

    # Parents and batches.

    def ask(self, n):
        parent = self.jobs[n]
        require(not parent.finished, f"parent {n} ran after its end")
        if not parent.children:
            parent.children = [self._enqueue(each, parent) for each in parent.plan.items]

    def answer(self, n, results):
        parent = self.jobs[n]
        if parent.answered_at is None:
            require(all(each.finished for each in parent.children), f"parent {n} went on too soon")
            expected = [each.result for each in parent.children]
            require(results == expected, f"parent {n} got {results}, and not {expected}")
            parent.answered_at = self.now

    def leave(self, n):
        self._finish(self.jobs[n], "done")

    def _note_batches(self):
        for batch in self.batches.values():
            if all(each.finished for each in batch.members):
                all_done = all(each.state == "done" for each in batch.members)
                batch.callbacks_allowed.add("then" if all_done else "on_failure")

    def call_back(self, n, which, members):
        batch = self.batches[n]
        require(not batch.has_called, f"batch {n} called back twice")
        require(which in batch.callbacks_allowed, f"batch {n} called {which}, which was not due")
        require(members == len(batch.members), f"batch {n} had only {members} members left")
        batch.has_called = True

    # When the worker has found nothing more to do.

    def rest(self):
        """Require that nothing is owed, and return how each job stands, and all effects so far."""
        for job in self._line():
            is_full = len(self._peers(job)) >= self._most(job)
            require(not (is_full or self._has_waited(job)), f"item {job.n} is due, and was left")
        for job in self.jobs.values():
            require(not (job.plan and self._can_go_on(job)), f"parent {job.n} was left waiting")
        for n, batch in self.batches.items():
            is_over = all(each.finished for each in batch.members)
            require(batch.has_called or not is_over, f"batch {n} never called back")
        jobs = {
            n: (job.state, job.reason, job.attempts if job.item else None, job.result)
            for n, job in self.jobs.items()
        }
        return jobs, self.effects

    def _can_go_on(self, parent):
        if parent.finished:
            return False
        if parent.answered_at is None:
            return all(each.finished for each in parent.children)
        return self.now >= parent.answered_at + parent.plan.lingers
