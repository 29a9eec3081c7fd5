"""Divides a worker's slots, each of which runs one job at a time, into groups called crews.

Celery tasks get a crew of their own, so that Celery's concurrency setting still applies to them.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ... import conf
from ...declare.adapters import WorkerPool
from ...declare.jobspec import JobSpec
from ...execution import attempt
from ...execution.base import Runner
from ...execution.jobs import JobExecution
from ...execution.observers import Observers
from ...execution.runners.slots import Slots
from ..heartbeat import Heartbeat
from .backlog import Backlog
from .intake import Intake
from .writer import Writer


class Share(NamedTuple):
    """The jobs, by name, that one group of slots runs, and how many may run at a time."""

    jobs: Mapping[str, JobSpec]
    size: int
    pool: WorkerPool | None = None
    claims_ahead: bool = True


def shares(jobs: Mapping[str, JobSpec], concurrency: int | None) -> list[Share]:
    """Group the jobs: ordinary ones first, then Celery's. With `concurrency`, make one group."""
    if concurrency or not jobs:
        return [Share(jobs, concurrency or conf.settings().concurrency)]
    by_pool: dict[WorkerPool | None, dict[str, JobSpec]] = defaultdict(dict, {None: {}})
    for name, spec in jobs.items():
        by_pool[spec.handler.adapter.pool][name] = spec
    return [
        Share(own, pool.size if pool else conf.settings().concurrency, pool)
        for pool, own in by_pool.items()
        if own
    ]


class Crew:
    """A group of slots, each running one job at a time, and the claimed jobs that wait for them."""

    def __init__(
        self,
        share: Share,
        heartbeat: Heartbeat,
        writer: Writer,
        observers: Observers,
        wake_claimer: threading.Event,
    ) -> None:
        self.jobs, self.size = share.jobs, share.size
        self._writer, self._observers = writer, observers
        caps = {name: q.concurrency for name, q in conf.settings().queues.items() if q.concurrency}
        self.intake = Intake(share.size, caps, time.monotonic(), claims_ahead=share.claims_ahead)
        self.backlog = Backlog(self.intake, writer, wake_claimer)
        self.slots = Slots(self.backlog, self.work, heartbeat.clock, heartbeat.lease, "job")

    def offer(self, jobs: list[JobExecution]) -> None:
        self.backlog.put(jobs)
        self.slots.fill()

    def work(self, job: JobExecution, runner: Runner | None) -> None:
        transition = attempt.run(job, runner, self._observers)
        if job.items:
            *others, transition = attempt.for_each_item(job, transition, self._observers)
            self._writer.submit_all(others)
        self.backlog.pass_on(job, transition)

    def report_timeout(self, job: JobExecution) -> None:
        """Count a timeout as a failed attempt now. The job stays claimed until its handler ends."""
        assert job.interruption is not None
        if not job.committed:
            for each in job.in_call or (job,):
                self._writer.count_timeout(each.claim, job.name, job.interruption)
            if len(job.in_call) <= 1:
                self._writer.submit(attempt.overdue(job))
        self._observers.failed(job.context(), job.interruption)
