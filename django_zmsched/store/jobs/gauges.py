"""Whether work is flowing, by index seeks: the cost does not grow with the backlog."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple

from django.db.models import Min

from ...models import Job, PausedQueue, Replica
from .. import db


class Gauges(NamedTuple):
    oldest_due_seconds: float
    stale_claims: int
    unpublished_claims: int
    published_jobs: int


def read() -> Gauges:
    now = db.now()
    paused = set(db.rows(PausedQueue).values_list("name", flat=True))
    return Gauges(
        max(0, (now - (longest_wait_since(oldest_due(now), paused) or now)).total_seconds()),
        stale_claims(now),
        unpublished_claims(),
        db.rows(Job).filter(state="published").count(),
    )


def stale_claims(now: datetime) -> int:
    alive = db.rows(Replica).filter(expires_at__gt=now).values("name")
    return db.rows(Job).filter(state="running").exclude(replica__in=alive).count()


def unpublished_claims() -> int:
    return db.rows(Job).filter(state="running", started_at=None).count()


def oldest_due(now: datetime) -> dict[tuple[str, str], datetime]:
    """By queue and name, since when the oldest due job has waited. A held job is not due."""
    pending = db.rows(Job).filter(state="pending")
    # These are still `later` only for a moment, or when no replica is there to promote them.
    come_due = pending.filter(stage="later", next_attempt_at__lte=now).values_list("queue", "name")
    oldest = {(queue, name): at for queue, name, at in come_due.annotate(Min("next_attempt_at"))}
    ready = pending.filter(stage="ready")
    for queue in db.distinct(ready, "queue"):
        for name in db.distinct(ready.filter(queue=queue), "name"):
            line = ready.filter(queue=queue, name=name)
            for priority in db.distinct(line, "priority"):
                first = line.filter(priority=priority).order_by("next_attempt_at")
                for (at,) in first.values_list("next_attempt_at")[:1]:
                    oldest[queue, name] = min(at, oldest.get((queue, name), at))
    return oldest


def longest_wait_since(
    oldest: Mapping[tuple[str, str], datetime], paused: Collection[str]
) -> datetime | None:
    """For the whole cluster. What a pause holds back waits on purpose, and does not count."""
    return min((at for (queue, _), at in oldest.items() if queue not in paused), default=None)
