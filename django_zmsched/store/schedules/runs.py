"""Records what became of each instant of a schedule.

A handler's transaction locks its `Run` row with `fence()`. Before another replica takes over the
schedule, it must mark that row as finished, so no takeover can happen during the transaction.
Renewing leases and firing schedules write to other tables, and never wait for this lock.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from uuid import UUID

from django.db.models import Case, F, QuerySet, Value, When

from ...common import current, ids, values
from ...models import Lease, Run, Schedule
from ...models.schedules import Cause
from ...triggers.timing import Skip
from .. import db, faults
from . import attendance
from .leases import DatabaseLeaseStore


def new(name: str, scheduled_for: datetime, outcome: str, **more: object) -> Run:
    return Run(id=UUID(ids.new()), name=name, scheduled_for=scheduled_for, outcome=outcome, **more)


def skipped(name: str, skip: Skip, cause: Cause | None, now: datetime) -> Run:
    through = skip.last if skip.instants > 1 else None
    several = {"count": skip.instants, "through": through, "cause": cause}
    return new(name, skip.first, skip.reason, remark=skip.remark, finished_at=now, **several)


def record(records: list[Run]) -> None:
    db.rows(Run).bulk_create([each for each in records if not _extend_pause(each)], db.BATCH)


def _extend_pause(run: Run) -> bool:
    """If `run` records instants skipped by a pause, merge it into that pause's earlier record.

    Returns whether it was merged, in which case it needs no row of its own.
    """
    if run.outcome != "paused":
        return False
    last = db.rows(Run).filter(name=run.name).order_by("-scheduled_for").first()
    if last is None or last.outcome != "paused":
        return False
    for row in db.rows(Schedule).filter(name=run.name, owed__isnull=False).only("owed"):
        if row.owed_instants[-1] > last.scheduled_for:
            return False  # An instant was due in between, so that record is of an earlier pause.
    through, count = run.through or run.scheduled_for, last.count + run.count
    same = db.rows(Run).filter(pk=last.pk)
    return bool(same.update(count=count, through=through, finished_at=run.finished_at))


def active() -> QuerySet[Run]:
    return db.rows(Run).filter(finished_at=None)


def fence(id: UUID, lease: float, *, done: bool = False) -> bool:
    """Lock the run's row until the commit, so that no other replica can end the run meanwhile.

    Returns False if the run has already ended, for example because another replica took over.
    """
    stands = active().filter(pk=id).update(outcome="done" if done else F("outcome"))
    db.vendor().limit_idling(db.connection(), lease)
    return bool(stands)


def report(
    id: UUID,
    outcome: str,
    error: str,
    finished_at: datetime | None,
    *,
    atomic: bool = False,
    rests_until: datetime | None = None,
) -> bool:
    """Write a run's outcome. False if the row is locked, so that the caller must try again.

    A replica that has lost the lease gives `rests_until`, when it will fire the schedule again.
    """
    if atomic and outcome == "done":
        # An atomic run commits `done` together with its writes, and `_report` never overwrites
        # that. So `lost` is written only if the database no longer has that commit.
        outcome, error = "lost", "the database no longer has its commit, as after a failover"
    try:
        return _report(id, outcome, error, finished_at, rests_until)
    except Exception as refusal:
        if not faults.is_bad_row(refusal):
            raise
        return _report(id, outcome, values.ascii_only(error), finished_at, rests_until)


@db.transactional
def _report(
    id: UUID, outcome: str, error: str, finished_at: datetime | None, rests_until: datetime | None
) -> bool:
    own, columns = db.rows(Run).filter(pk=id), ["outcome", "error", "finished_at", "cause_json"]
    if (run := db.lock_available(own.only(*columns)).first()) is None:
        return not own.exists()
    loss = run.loss or (Cause("lease-lost") if rests_until else None)
    if loss and finished_at:
        # A replica that reports has not died, whatever the others took it for.
        kind = "expired" if loss.kind in ("died", "gone") else loss.kind
        run.cause = replace(loss, kind=kind, until=rests_until or finished_at)
    if run.finished_at is None:
        if run.outcome != "done":  # Keep a `done` that was committed with the handler's writes.
            run.outcome, run.error = outcome, error
        run.finished_at = finished_at
    db.update_each([run], columns)
    return True


def lose(runs: QuerySet[Run], now: datetime, why: str, cause: Cause | None = None) -> None:
    """Mark unfinished runs as lost, skipping locked rows. It needs a transaction."""
    free = list(db.lock_available(runs.filter(finished_at=None)).values_list("pk", flat=True))
    text = Run._meta.get_field("error")
    error = Case(When(outcome="running", then=Value(why)), default="error", output_field=text)
    outcome = Case(When(outcome="running", then=Value("lost")), default="outcome")
    ended = {"finished_at": now, **({"cause_json": cause.as_json()} if cause else {})}
    # `outcome` is set last: MySQL assigns left to right, and `error` depends on its old value.
    db.rows(Run).filter(pk__in=free).update(**ended, error=error, outcome=outcome)


def lose_for_absence(run: Run, now: datetime) -> None:
    """Mark a run as lost because its replica has not kept the lease. It needs a transaction."""
    fate = attendance.fate_of(run.replica, run.name, now)
    why = {
        "expired": "its lease ran out, and was taken over",
        "died": "its replica died",
        "shut-down": "its replica was shut down",
        "gone": "its replica is gone",
    }[fate.kind]
    lose(db.rows(Run).filter(pk=run.pk), now, why, fate)


def superseded(ids: Collection[UUID]) -> dict[UUID, str]:
    """Return those of the runs that others have ended, each with the reason."""
    reasons = dict.fromkeys(ids, "the run was superseded")
    for run in db.rows(Run).filter(pk__in=ids).only("finished_at", "cause_json"):
        if run.finished_at is None:
            del reasons[run.id]
        elif run.loss and run.loss.kind == "released":
            reasons[run.id] = "it was released by hand"
    return reasons


def holding(leases: Collection[Lease]) -> dict[str, str]:
    """Return, by each lease's key, the id of the run that it is held for, or ""."""
    found = active().filter(name__in=[each.key for each in leases])
    ids = {(name, replica): id for name, replica, id in found.values_list("name", "replica", "pk")}
    return {each.key: str(ids.get((each.key, each.holder), "")) for each in leases}


@db.transactional
def force_release(key: str, holder: str, run_id: str | None = None) -> bool:
    """Take a lease from its holder and mark its run lost, waiting if the run's row is locked.

    With `run_id`, it does so only if the lease is still held for that run ("" for no run).
    """
    now = db.now()
    held = db.rows(Lease).filter(key=key, holder=holder, released=False)
    if not held.exists():
        return False
    run = active().filter(name=key, replica=holder)
    locked = [str(id) for id in run.select_for_update().values_list("pk", flat=True)]
    if run_id is not None and run_id not in (locked or [""]):
        return False
    lose(run, now, "its lease was released by hand", Cause("released", by=current.actor.get()))
    DatabaseLeaseStore().release(key, holder)
    return True
