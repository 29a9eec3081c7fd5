"""Records which replicas are alive, and takes back the work of those that are not."""

from datetime import datetime, timedelta
from typing import Any, TypeVar

from django.db.models import QuerySet

from ..models import Job, Lease, Replica, Run
from . import clock_steps, db
from .jobs import changes, damage, lifecycle
from .schedules import attendance, runs

W = TypeVar("W", Job, Run)


@db.retried
def beat(replica: Replica, lease: float, *, declare: bool) -> bool:
    """Write the replica's heartbeat. Returns whether the database had lost the previous one.

    The `serves` column, which lists the replica's schedules, jobs and queues, is written only if
    that heartbeat was lost or `declare` is true.
    """
    last_beat, now = replica.beat_at, db.now()
    expires_at = now + timedelta(seconds=lease)
    columns = {field: getattr(replica, field) for field in ("busy", "progress", "trouble")}
    columns |= {"beat_at": now, "expires_at": expires_at}
    declared = {"serves": replica.serves} if declare else {}
    own = db.rows(Replica).filter(name=replica.name)
    # Match with `gte` and not equality: a later heartbeat may have been stored even though the
    # database's reply never reached us.
    kept = last_beat and own.filter(beat_at__gte=last_beat).update(**columns, **declared)
    # No match means that a failover lost our last heartbeat. `serves` may be lost too, so write it.
    found = kept or own.update(**columns, serves=replica.serves)
    replica.beat_at, replica.expires_at = now, expires_at
    if not found:
        _insert(replica)
    return bool(last_beat) and not kept


def _insert(replica: Replica) -> None:
    replica.started_at = replica.started_at or replica.beat_at
    # A replica that was wrongly deleted as dead reuses its old id. The replica with the highest id
    # is assumed to have the newest code, so a new id could let old schedule definitions win. It
    # takes a new id only if another replica has the old one, as can happen after a failover.
    if replica.pk and db.rows(Replica).filter(pk=replica.pk).exists():
        replica.pk = None
    replica.save(using=db.alias(), force_insert=True)


@db.retried
def leave(name: str) -> None:
    db.rows(Replica).filter(name=name).delete()


@db.retried
def expiries() -> dict[str, datetime]:
    return dict(db.rows(Replica).values_list("name", "expires_at"))


@db.retried
def rewind() -> None:
    """Reset heartbeats that are dated in the future because the database's clock was set back.

    Otherwise a dead replica would seem alive until the clock had caught up.
    """
    now = db.now()
    ahead = db.rows(Replica).filter(beat_at__gt=now + clock_steps.SMALLEST)
    for name, beat_at, expires_at in ahead.values_list("name", "beat_at", "expires_at"):
        expiry = now + (expires_at - beat_at)
        if ahead.filter(name=name).update(beat_at=now, expires_at=expiry):
            db.rows(Lease).filter(holder=name, expires_at__gt=expiry).update(expires_at=expiry)


@db.retried
def delete_expired(now: datetime) -> None:
    expired = db.rows(Replica).filter(expires_at__lte=now)
    for name, beat_at, serves in expired.values_list("name", "beat_at", "serves"):
        if "schedules" in serves:
            attendance.depart(name, serves["schedules"], beat_at, died=True)
    # The expiry is tested again in the DELETE itself, so that a replica whose heartbeat has just
    # arrived is not deleted.
    expired.delete()


@db.retried
def reap() -> bool:
    """Requeue the jobs of dead replicas, and mark their schedule runs as lost.

    Returns True if some jobs or runs remain, so that another call is needed.
    """
    running = db.rows(Job).filter(state="running")
    owners = _orphaned(running).union(_orphaned(runs.active()))
    if not (dead := list(owners)):
        return False
    orphans = changes.jobs().filter(state="running", replica__in=dead)
    if orphans.exists():
        damage.contain(orphans, "taken back from a dead replica", _take_back)
    if (lost := runs.active().filter(replica__in=dead)).exists():
        with db.write():
            now = db.now()
            for run in _lock_orphans(lost.only("name", "replica")):
                runs.lose_for_absence(run, now)
    return owners.all().exists()


@db.transactional
def _take_back(jobs: QuerySet[Job]) -> int:
    orphans, now = _lock_orphans(jobs), db.now()
    for job in orphans:
        lifecycle.lose(job, now)
    changes.save(orphans, now)
    return len(orphans)


def _lock_orphans(work: QuerySet[W]) -> list[W]:
    locked = list(db.lock_available(work)[: db.BATCH])
    # Look again under the locks: a replica that was taken for dead may have returned and claimed
    # one of these since. It writes its row before it claims, so this read sees that row.
    back = db.rows(Replica).filter(name__in={each.replica for each in locked})
    alive = set(back.values_list("name", flat=True))
    return [each for each in locked if each.replica not in alive]


def _orphaned(work: QuerySet[Job] | QuerySet[Run]) -> QuerySet[Any, Any]:
    alive = db.rows(Replica).values("name")
    return work.exclude(replica__in=alive).values_list("replica", flat=True)
