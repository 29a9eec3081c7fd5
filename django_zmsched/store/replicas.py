"""Who is alive, and what happens to the work of those who are not."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet

from ..models import Job, Replica, Run
from . import changes, db, lifecycle, runs


@db.retried
def beat(replica: Replica, lease: float, *, declare: bool) -> None:
    """Write the replica's row. If it was taken for dead, it returns under its old id."""
    now = replica.beat_at = db.now()
    replica.expires_at = now + timedelta(seconds=lease)
    changing = ["beat_at", "expires_at", "busy", "progress", "trouble", *["serves"] * declare]
    own = db.rows(Replica).filter(name=replica.name)
    if not own.update(**{field: getattr(replica, field) for field in changing}):
        replica.started_at = replica.started_at or now
        replica.save(using=db.alias(), force_insert=True)


@db.retried
def leave(name: str) -> None:
    db.rows(Replica).filter(name=name).delete()


@db.retried
def expiries() -> dict[str, datetime]:
    return dict(db.rows(Replica).values_list("name", "expires_at"))


@db.retried
def bury(now: datetime) -> None:
    # The condition is in the statement: a replica that beats at the last moment stays.
    db.rows(Replica).filter(expires_at__lte=now).delete()


@db.retried
def reap() -> bool:
    """Return the work of replicas that have no row. True if some is left for another look."""
    jobs, active = db.rows(Job).filter(state="running"), runs.active()
    owners = _orphaned(jobs).union(_orphaned(active))
    if not (dead := list(owners)):
        return False
    changes.sweep(changes.jobs().filter(state="running", replica__in=dead), lifecycle.lose)
    if (lost := active.filter(replica__in=dead)).exists():
        with db.write():
            runs.lose(lost, "its replica died", db.now())
    return owners.all().exists()


def _orphaned(work: QuerySet[Job] | QuerySet[Run]) -> QuerySet[Any, Any]:
    return work.exclude(replica__in=db.rows(Replica).values("name")).values_list(
        "replica", flat=True
    )
