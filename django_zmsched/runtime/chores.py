"""What a worker does for the queue besides running jobs."""

import math
from datetime import datetime

from .. import clock
from ..models import Job
from ..registry import Registry
from ..store import batches, gates, redeploys, sweeps
from . import verdicts


class Chores:
    def __init__(self, registry: Registry, lease: float) -> None:
        self._registry, self._lease = registry, lease
        self._limit_of = {name: spec.limit for name, spec in registry.jobs.items()}
        self._next_review = -math.inf
        self.batches_open = False

    def do(self) -> float:
        """Returns 0 if jobs may have become ready, or else how long until the next chore."""
        jobs = self._registry.jobs
        changed = 0
        if (elapsed := clock.elapsed(clock.current())) >= self._next_review:
            changed += (released := redeploys.review(self._limit_of))
            self._next_review = elapsed + (0 if released else self._lease)
        now, *times = agenda = sweeps.agenda()

        def due(at: datetime | None) -> bool:
            return at is not None and at <= now

        if due(agenda.expire):
            changed += sweeps.expire(now, list(jobs), self._expire)
        if due(agenda.promote):
            changed += sweeps.promote(now)
        if due(agenda.recall):
            changed += sweeps.recall(now)
        if due(agenda.admit):
            changed += gates.admit(now, self._limit_of)
        self.batches_open = agenda.close is not None
        if self.batches_open:
            changed += batches.close_finished()
        if changed:
            return 0
        return min(
            ((at - now).total_seconds() for at in times if at and at > now), default=math.inf
        )

    def _expire(self, job: Job, now: datetime) -> None:
        verdicts.fail(job, now, self._registry.jobs[job.name], "cancelled", "expired")
