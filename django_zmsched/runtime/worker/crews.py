"""Which jobs share slots. Tasks that another library declares keep to its worker's size."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ... import conf
from ...declare.jobspec import JobSpec
from ...declare.sources import WorkerPool
from ...execution.runners.slots import Slots
from .backlog import Backlog


class Share(NamedTuple):
    """Some jobs by name, and how many of them may run at a time."""

    jobs: Mapping[str, JobSpec]
    size: int
    pool: WorkerPool | None = None


def shares(jobs: Mapping[str, JobSpec], concurrency: int | None) -> list[Share]:
    """Divide the jobs, with ordinary ones first. A `concurrency` is for all of them together."""
    if concurrency or not jobs:
        return [Share(jobs, concurrency or conf.settings().concurrency)]
    by_pool: dict[WorkerPool | None, dict[str, JobSpec]] = defaultdict(dict, {None: {}})
    for name, spec in jobs.items():
        by_pool[spec.handler.pool][name] = spec
    return [
        Share(own, pool.size if pool else conf.settings().concurrency, pool)
        for pool, own in by_pool.items()
        if own
    ]


@dataclass
class Crew:
    """The slots of one share, and the claimed jobs that wait for them."""

    jobs: Mapping[str, JobSpec]
    size: int
    backlog: Backlog
    slots: Slots
    #: When its claimer last found no more to claim.
    ran_dry_at: float = -math.inf

    def __post_init__(self) -> None:
        self.backlog.fill_slots = self.slots.fill
