"""Whether work is flowing, by index seeks: the cost does not grow with the backlog."""

from datetime import datetime
from typing import NamedTuple

from ..models import Job, PausedQueue, Replica
from . import db


class Gauges(NamedTuple):
    oldest_due_seconds: float
    stale_claims: int
    unpublished_claims: int
    published_jobs: int


def read() -> Gauges:
    now = db.now()
    return Gauges(
        (now - _oldest_due(now)).total_seconds(),
        stale_claims(now),
        unpublished_claims(),
        db.rows(Job).filter(state="published").count(),
    )


def stale_claims(now: datetime) -> int:
    alive = db.rows(Replica).filter(expires_at__gt=now).values("name")
    return db.rows(Job).filter(state="running").exclude(replica__in=alive).count()


def unpublished_claims() -> int:
    return db.rows(Job).filter(state="running", started_at=None).count()


def _oldest_due(now: datetime) -> datetime:
    """Or `now`. What a pause or a limit holds back waits on purpose, and does not count."""
    pending = db.rows(Job).filter(state="pending")
    paused = set(db.rows(PausedQueue).values_list("name", flat=True))
    # These are still `later` only when no replica is there to promote them.
    lanes = [pending.filter(stage="later", next_attempt_at__lte=now).exclude(queue__in=paused)]
    ready = pending.filter(stage="ready")
    for queue in set(db.distinct(ready, "queue")) - paused:
        for name in db.distinct(ready.filter(queue=queue), "name"):
            lane = ready.filter(queue=queue, name=name)
            lanes += [lane.filter(priority=each) for each in db.distinct(lane, "priority")]
    heads = (lane.order_by("next_attempt_at").values_list("next_attempt_at")[:1] for lane in lanes)
    return min([now, *(at for head in heads for (at,) in head)])
