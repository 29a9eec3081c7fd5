"""Measures the backlog for monitoring. Counts of due jobs are capped, to keep the queries cheap."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple

from django.db.models import Min, Q

from ... import conf
from ...declare import registry
from ...models import Job, PausedQueue, Replica
from .. import db, engines, lines, snapshots

MOST_COUNTED = 100_000


class Gauges(NamedTuple):
    oldest_due_seconds: float
    stale_claims: int
    unpublished_claims: int
    published_jobs: int
    #: How many jobs are due in each queue. A paused queue reports 0, so that no autoscaler reacts.
    queue_due_jobs: Mapping[str, int]
    queue_oldest_due_seconds: Mapping[str, float]
    oldest_snapshot: snapshots.Snapshot | None = None


def read() -> Gauges:
    now = db.now()
    paused = set(db.rows(PausedQueue).values_list("name", flat=True))
    waits: dict[str, float] = defaultdict(float)
    for (queue, _), at in oldest_due(now).items():
        if queue not in paused:
            waits[queue] = max(waits[queue], (now - at).total_seconds())
    # List the known queues even if they are empty, so that they report 0. An autoscaler would treat
    # a missing metric as a fault.
    declared = (spec.queue for spec in registry.project().jobs.values())
    queues = sorted({"default", *conf.settings().queues, *declared, *paused, *waits})
    return Gauges(
        max(waits.values(), default=0),
        stale_claims(now),
        unpublished_claims(),
        db.rows(Job).filter(state="published").count(),
        {queue: _count_due(queue, now) if queue in waits else 0 for queue in queues},
        {queue: waits.get(queue, 0) for queue in queues},
        snapshots.oldest(),
    )


def _count_due(queue: str, now: datetime) -> int:
    parts = lines.ready(), lines.come_due(now).order_by()
    return min(sum(due.filter(queue=queue)[:MOST_COUNTED].count() for due in parts), MOST_COUNTED)


def stale_claims(now: datetime) -> int:
    alive = db.rows(Replica).filter(expires_at__gt=now).values("name")
    return db.rows(Job).filter(state="running").exclude(replica__in=alive).count()


def unpublished_claims() -> int:
    """Count the jobs that were claimed for sending to a Celery broker, and are not yet sent.

    They are `running` with no `started_at`. So is a rate-limited job that waits for a process to
    run in, so a job with a limit is counted only if its queue is sent to a broker.
    """
    relayed = [name for name, queue in conf.settings().queues.items() if queue.transport]
    unstarted = db.rows(Job).filter(state="running", started_at=None)
    return unstarted.filter(Q(limit_key=None) | Q(queue__in=relayed)).count()


def oldest_due(now: datetime) -> dict[tuple[str, str], datetime]:
    """Return the earliest due time by queue and name, ignoring jobs that a limit holds back."""
    by_name = lines.come_due(now).order_by().values_list("queue", "name")
    come_due = by_name.annotate(Min("next_attempt_at"))
    oldest: dict[tuple[str, str], datetime] = {}
    for queue, name, at in (*come_due, *engines.current().oldest_ready()):
        oldest[queue, name] = min(at, oldest.get((queue, name), at))
    return oldest


def longest_wait_since(
    oldest: Mapping[tuple[str, str], datetime], paused: Collection[str]
) -> datetime | None:
    """Return the earliest of `oldest`, leaving out paused queues, whose jobs wait on purpose."""
    return min((at for (queue, _), at in oldest.items() if queue not in paused), default=None)
