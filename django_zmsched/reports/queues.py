from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Count, Q

from .. import conf
from ..declare import registry
from ..models import Job
from ..models.jobs import FINISHED
from ..store import db, lines, snapshots
from ..store.jobs import gauges
from . import jobs
from .replicas import Cluster
from .words import Tally

#: Future and finished jobs can pile up harmlessly, so counting them stops at this number.
CAP = 100_000
COLUMNS = ("due", "held", "later", "running", "published", *FINISHED)


@dataclass
class QueueReport:
    name: str
    paused: bool
    counts: dict[str, Tally]
    oldest_due: datetime | None
    #: This is like `oldest_due`, but only among the jobs that a live replica would claim.
    oldest_handled: datetime | None


@dataclass
class Census:
    queues: list[QueueReport] = field(default_factory=list)
    totals: dict[str, Tally] = field(default_factory=dict)
    #: Counts, by name and queue, the due jobs that no live replica would claim.
    unhandled: Counter[tuple[str, str]] = field(default_factory=Counter)
    #: The finished states of which only the newest `CAP` jobs were counted.
    uncounted: list[str] = field(default_factory=list)
    stale_claims: int = 0
    #: Counts the jobs that a relay has claimed and not yet handed to the broker.
    unpublished: int = 0
    #: When the longest-waiting job became due, leaving out paused queues.
    oldest_due: datetime | None = None
    #: The snapshot that keeps the database from removing what finished jobs leave behind.
    snapshot: snapshots.Snapshot | None = None


def known() -> set[str]:
    declared = {spec.queue for spec in registry.project().jobs.values()}
    return declared | conf.settings().queues.keys()


def census(cluster: Cluster) -> Census:
    found, now, table = Census(), cluster.now, db.rows(Job)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    oldest: dict[str, datetime] = {}
    handled: dict[str, datetime] = {}
    for due in jobs.waiting("due", now):
        by_name = table.filter(due).values_list("queue", "name")
        for queue, name, count in by_name.annotate(Count("id")):
            counts["due"][queue] += count
            if not cluster.handles(name, queue):
                found.unhandled[name, queue] += count
    waiting_since = gauges.oldest_due(now)
    for (queue, name), since in waiting_since.items():
        oldest[queue] = min(since, oldest.get(queue, since))
        if cluster.handles(name, queue):
            handled[queue] = min(since, handled.get(queue, since))
    found.oldest_due = gauges.longest_wait_since(waiting_since, cluster.paused_queues)
    found.stale_claims, found.unpublished = gauges.stale_claims(now), gauges.unpublished_claims()
    found.snapshot = snapshots.oldest()
    [held] = jobs.waiting("held", now)
    uncapped = {"held": held, "running": Q(state="running"), "published": Q(state="published")}
    for column, which in uncapped.items():
        counts[column].update(dict(table.filter(which).values_list("queue").annotate(Count("id"))))

    capped: dict[str, set[str]] = defaultdict(set)
    for queue in db.distinct(lines.later(), "queue"):
        later = table.filter(*jobs.waiting("later", now), queue=queue)[: CAP + 1].count()
        counts["later"][queue] = min(later, CAP)
        if later > CAP:
            capped["later"].add(queue)
    # For finished jobs, `CAP` applies to each state across all queues. Applying it to each queue
    # would need another index, which would slow down every job.
    for state in FINISHED:
        parts, has_older = jobs.newest_counted(state, CAP)
        for part in parts:
            counts[state].update(dict(part.values_list("queue").annotate(Count("state"))))
        found.uncounted += [state] * has_older

    for name in sorted(known().union(cluster.paused_queues, *counts.values())):
        tallies = {
            each: Tally(counts[each][name], name in capped[each] or each in found.uncounted)
            for each in COLUMNS
        }
        paused = name in cluster.paused_queues
        found.queues.append(QueueReport(name, paused, tallies, oldest.get(name), handled.get(name)))
    found.totals = {
        each: Tally(counts[each].total(), bool(capped[each]) or each in found.uncounted)
        for each in COLUMNS
    }
    return found
