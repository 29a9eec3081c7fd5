"""Measures the backlog for monitoring. Counts of due jobs are capped, to keep the queries cheap."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple

from django.db.models import Min, Q

from ... import conf
from ...declare import registry
from ...models import Job, PausedQueue, Replica
from .. import db, engines, lines, snapshots
from ..bookmarks import horizon, indexes, looks
from . import missing_keys

MOST_COUNTED = 100_000
#: The replicas that were alive when `_odd_claims` last found none, and until when that is trusted.
_all_clear: tuple[set[str], float] = set(), 0.0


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
    now, engine = db.now(), engines.current()
    looks.look(indexes.FOR_HOUSEKEEPING)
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
        *_odd_claims(now),
        engine.count_published(),
        {q: count_due(q, now, MOST_COUNTED) if q in waits else 0 for q in queues},
        {queue: waits.get(queue, 0) for queue in queues},
        snapshots.oldest(),
    )


def count_due(queue: str, now: datetime, most: int) -> int:
    """Count a queue's due jobs, up to `most`. Those that wait for an encryption key are due too."""
    lacking_keys = missing_keys.waiting().filter(queue=queue)[:most].count()
    return min(engines.current().count_due(queue, now, most) + lacking_keys, most)


def _odd_claims(now: datetime) -> tuple[int, int]:
    """Count the stale claims and the unpublished ones.

    Under an old snapshot, that reads an entry for every job that has run since. So if there were
    none, they are then counted again only now and then, or when a replica has stopped beating.
    """
    global _all_clear
    if not looks.are_in_use():
        return stale_claims(now), unpublished_claims()
    alive = set(db.rows(Replica).filter(expires_at__gt=now).values_list("name", flat=True))
    (were_alive, until), began = _all_clear, time.monotonic()
    if were_alive <= alive and began < until:
        _all_clear = alive, until
        return 0, 0
    stale, unpublished = stale_claims(now), unpublished_claims()
    _all_clear = alive, began + (0 if stale or unpublished else horizon.rest_after(began))
    return stale, unpublished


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
    lacking_keys = (
        missing_keys.waiting().values_list("queue", "name").annotate(Min("published_for"))
    )
    for queue, name, at in (*come_due, *lacking_keys, *engines.current().oldest_ready()):
        oldest[queue, name] = min(at, oldest.get((queue, name), at))
    return oldest


def longest_wait_since(
    oldest: Mapping[tuple[str, str], datetime], paused: Collection[str]
) -> datetime | None:
    """Return the earliest of `oldest`, leaving out paused queues, whose jobs wait on purpose."""
    return min((at for (queue, _), at in oldest.items() if queue not in paused), default=None)
