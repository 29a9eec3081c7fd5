from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from ..declare import registry
from ..models import Job, NameSample, Schedule
from ..models.jobs import FINISHED
from ..store import db, samples
from . import jobs, queues, words
from .replicas import Cluster


@dataclass
class Period:
    done: int = 0
    failed: int = 0
    run_times: Counter[str] = field(default_factory=Counter)

    @property
    def median(self) -> float | None:
        return words.percentile(self.run_times, 50)

    @property
    def p95(self) -> float | None:
        return words.percentile(self.run_times, 95)


@dataclass
class Name:
    name: str
    #: The queue that the job declares, and any others that jobs of this name are in.
    queues: set[str] = field(default_factory=set)
    #: The queues on which no live replica would run a job of this name.
    unhandled: list[str] = field(default_factory=list)
    handled: bool = False
    hour: Period = field(default_factory=Period)
    day: Period = field(default_factory=Period)
    error_type: str = ""
    error_at: datetime | None = None
    error_job_id: UUID | None = None


#: Maps each order that a user can choose to its sort key.
ORDERS = {
    "failing": lambda each: (-each.hour.failed, -each.day.failed, each.handled, each.name),
    "slow": lambda each: (-(each.hour.p95 or 0), -(each.day.p95 or 0), each.name),
    "name": lambda each: each.name,
}


def find(cluster: Cluster, search: str = "", order: str = "failing") -> list[Name]:
    found: dict[str, Name] = {}
    for name, queue in _known(cluster):
        found.setdefault(name, Name(name)).queues.update([queue] if queue else [])
    for attribute, (period, seconds) in zip(("hour", "day"), samples.SLOTS.items(), strict=True):
        rows = db.rows(NameSample).filter(seconds=seconds, start__gt=cluster.now - period)
        columns = ("done", "failed", "run_times", "error_type", "error_at", "error_job_id")
        oldest_first = rows.order_by("start").values_list("name", *columns)
        for name, done, failed, times, *error in oldest_first:
            each = found.get(name) or found.setdefault(name, Name(name))
            total = getattr(each, attribute)
            total.done, total.failed = total.done + done, total.failed + failed
            total.run_times.update(times)
            if error[1]:
                each.error_type, each.error_at, each.error_job_id = error
    served = {name for replica in cluster.working for name in replica.serves.get("jobs", ())}
    for each in found.values():
        each.unhandled = sorted(q for q in each.queues if not cluster.handles(each.name, q))
        each.handled = each.name in served and not each.unhandled
    wanted = (each for each in found.values() if search.strip().lower() in each.name.lower())
    return sorted(wanted, key=ORDERS[order])


def _known(cluster: Cluster) -> Iterator[tuple[str, str | None]]:
    """Yield (job name, queue or None) for each job known to the code, a replica or the database."""
    yield from ((spec.name, spec.queue) for spec in registry.project().jobs.values())
    aliases = {name for name, spec in registry.project().jobs.items() if name != spec.name}
    for replica in cluster.working:
        yield from ((name, None) for name in set(replica.serves.get("jobs", ())) - aliases)
    yield from db.rows(Schedule).exclude(job_name="").values_list("job_name", "queue").distinct()
    parts = [db.rows(Job).filter(jobs.in_state("unfinished"))]
    parts += [part for state in FINISHED for part in jobs.newest_counted(state, queues.CAP)[0]]
    for part in parts:
        yield from part.values_list("name", "queue").distinct()
