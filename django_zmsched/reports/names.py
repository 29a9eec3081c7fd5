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
    #: The queues in which jobs of this name wait, and no live replica would run them.
    unhandled: list[str] = field(default_factory=list)
    #: Whether some replica runs it, and none of its jobs waits in vain.
    handled: bool = False
    hour: Period = field(default_factory=Period)
    day: Period = field(default_factory=Period)
    error_type: str = ""
    error_at: datetime | None = None
    error_job_id: UUID | None = None


#: Maps each order that a user can choose to its sort key.
ORDERS = {
    "failing": lambda each: (-each.hour.failed, -each.day.failed, not each.unhandled, each.name),
    "slow": lambda each: (-(each.hour.p95 or 0), -(each.day.p95 or 0), each.name),
    "name": lambda each: each.name,
}


def find(cluster: Cluster, search: str = "", order: str = "failing") -> list[Name]:
    found: dict[str, Name] = {}
    unfinished = db.rows(Job).filter(jobs.in_state("unfinished"))
    waiting = set(unfinished.values_list("name", "queue").distinct())
    for name, queue in (*_known(cluster), *waiting):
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
    _add_silent_deaths(found, cluster.now)
    for each in found.values():
        idle = {queue for queue in each.queues if not cluster.handles(each.name, queue)}
        each.unhandled = sorted(queue for queue in idle if (each.name, queue) in waiting)
        has_a_queue = not each.queues or each.queues != idle
        each.handled = each.name in served and has_a_queue and not each.unhandled
    wanted = (each for each in found.values() if search.strip().lower() in each.name.lower())
    return sorted(wanted, key=ORDERS[order])


def _add_silent_deaths(found: dict[str, Name], now: datetime) -> None:
    """Let a job that died without raising an error, as in a deadlock, be a name's last error."""
    recent = {"finished_at__gt": now - max(samples.SLOTS)}
    for part in jobs.newest_finished("dead"):
        dead = part.filter(reason__in=["crashed", "damaged", "deadlocked"], **recent)
        newest = dead.values_list("name", "reason", "finished_at", "id")[: jobs.LIST_CAP]
        for name, reason, at, id in newest:
            each = found.setdefault(name, Name(name))
            if at and not (each.error_at and each.error_at >= at):
                each.error_type, each.error_at, each.error_job_id = reason, at, id


def _known(cluster: Cluster) -> Iterator[tuple[str, str | None]]:
    """Yield (job name, queue or None) from the code, replicas, schedules and finished jobs."""
    yield from ((spec.name, spec.queue) for spec in registry.project().jobs.values())
    aliases = {name for name, spec in registry.project().jobs.items() if name != spec.name}
    for replica in cluster.working:
        yield from ((name, None) for name in set(replica.serves.get("jobs", ())) - aliases)
    yield from db.rows(Schedule).exclude(job_name="").values_list("job_name", "queue").distinct()
    for state in FINISHED:
        for part in jobs.newest_counted(state, queues.CAP)[0]:
            yield from part.values_list("name", "queue").distinct()
