"""How much work there is, by queue and state."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Count, Q, QuerySet

from .. import conf
from ..declare import registry
from ..models import Job
from ..models.jobs import FINISHED
from ..store import db
from ..store.jobs import gauges
from . import jobs
from .replicas import Cluster
from .words import Tally

#: Future and finished jobs pile up without being a problem, so they are counted only this far.
CAP = 10_000
COLUMNS = ("due", "held", "later", "running", "published", *FINISHED)


@dataclass
class Queue:
    name: str
    paused: bool
    counts: dict[str, Tally]
    oldest_due: datetime | None
    #: Of the jobs that a live replica would claim.
    oldest_handled: datetime | None


@dataclass
class Census:
    queues: list[Queue] = field(default_factory=list)
    totals: dict[str, Tally] = field(default_factory=dict)
    #: By name and queue, the due jobs that no live replica would claim.
    unhandled: Counter[tuple[str, str]] = field(default_factory=Counter)
    stale_claims: int = 0
    #: Claimed by a relay, and not yet at the broker.
    unpublished: int = 0
    #: Apart from paused queues.
    oldest_due: datetime | None = None


def known() -> set[str]:
    declared = {spec.queue for spec in registry.project().jobs.values()}
    return declared | conf.settings().queues.keys()


def census(cluster: Cluster) -> Census:
    found, now, table = Census(), cluster.now, db.rows(Job)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    oldest: dict[str, datetime] = {}
    handled: dict[str, datetime] = {}
    for due in jobs.waiting("due", now):
        for queue, name, count in (
            table.filter(due).values_list("queue", "name").annotate(Count("id"))
        ):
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
    for column, which in (
        ("held", jobs.waiting("held", now)[0]),
        ("running", Q(state="running")),
        ("published", Q(state="published")),
    ):
        counts[column].update(dict(table.filter(which).values_list("queue").annotate(Count("id"))))

    later = table.filter(*jobs.waiting("later", now)).order_by("next_attempt_at")
    capped = {"later": _count_some([later], counts["later"])}
    for state in FINISHED:
        capped[state] = _count_some(jobs.newest_finished(state), counts[state])

    for name in sorted(known().union(cluster.paused_queues, *counts.values())):
        tallies = {each: Tally(counts[each][name], capped.get(each, False)) for each in COLUMNS}
        paused = name in cluster.paused_queues
        found.queues.append(Queue(name, paused, tallies, oldest.get(name), handled.get(name)))
    found.totals = {each: Tally(counts[each].total(), capped.get(each, False)) for each in COLUMNS}
    return found


def _count_some(parts: Iterable[QuerySet[Job]], by_queue: Counter[str]) -> bool:
    """Returns whether there are more than were counted."""
    for part in parts:
        room = CAP - by_queue.total()
        queues = list(part.values_list("queue", flat=True)[: room + 1])
        by_queue.update(queues[:room])
        if len(queues) > room:
            return True
    return False
