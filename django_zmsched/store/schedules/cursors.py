"""The cursor, and what operators do to a schedule."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from ...models import Job, Run, Schedule
from ...triggers.timing import Busy
from .. import db
from . import runs

STATE = ["next_at", "fire_at", "run_requested", "last_run_id", "last_job_id", "error"]


class Due(NamedTuple):
    id: int
    name: str
    fingerprint: str
    job_name: str


def next_look(ignored: Collection[str], after: datetime | None) -> tuple[datetime, datetime | None]:
    """The database's time, and when the first schedule without such a fingerprint is due."""
    where, params = "fire_at IS NOT NULL", []
    if after:
        where, params = "fire_at > %s", [db.stored_instant(after)]
    if ignored:
        where += f" AND fingerprint NOT IN ({', '.join(['%s'] * len(ignored))})"
    first = (
        f"(SELECT fire_at FROM {Schedule._meta.db_table} WHERE {where} ORDER BY fire_at LIMIT 1)"
    )
    now, fire_at = db.now_and(first, params=[*params, *ignored])
    return now, fire_at


def due(now: datetime, ignored: Collection[str]) -> list[Due]:
    rows = db.rows(Schedule).filter(fire_at__lte=now).exclude(fingerprint__in=ignored)
    # Twice a batch, so that two replicas can each take one.
    return list(map(Due._make, rows.order_by("fire_at").values_list(*Due._fields)[: 2 * db.BATCH]))


def take(candidates: Collection[Due], now: datetime, most: int) -> list[Schedule]:
    """Lock those that are still due. Needs a transaction, in which `save` then moves their cursors.

    This is why no instant starts twice. A slower replica that saw the same row as due finds it
    either locked or, with the cursor moved, no longer due.
    """
    seen = {each.id: each.fingerprint for each in candidates}
    still_due = db.lock_available(db.rows(Schedule).filter(pk__in=seen, fire_at__lte=now))
    return [row for row in still_due[:most] if row.fingerprint == seen[row.id]]


def save(rows: list[Schedule]) -> None:
    db.update_each(rows, STATE)


@db.retried
def set_aside(due: Due, why: str) -> None:
    """For a schedule that cannot be fired. A stored one stays broken until somebody saves it."""
    row = db.rows(Schedule).filter(pk=due.id, fingerprint=due.fingerprint)
    if due.fingerprint:
        # No code has this fingerprint, so the next sync writes the definition anew.
        row.update(fingerprint="damaged")
    else:
        row.update(error=why, fire_at=None, run_requested=False)


def last_runs(rows: Iterable[Schedule]) -> dict[int, Run]:
    owners = {row.last_run_id: row.id for row in rows if row.last_run_id}
    return {owners[id]: run for id, run in db.rows(Run).defer("error").in_bulk(owners).items()}


def last_jobs(rows: Iterable[Schedule]) -> dict[int, Busy]:
    owners = {row.last_job_id: row.id for row in rows if row.last_job_id}
    jobs = db.rows(Job).filter(pk__in=owners).values_list("pk", "enqueued_at", "finished_at")
    return {owners[id]: Busy(since, until) for id, since, until in jobs}


def pass_over(row: Schedule, reason: str, now: datetime, *, jittered: bool = True) -> None:
    """Account for what is due without running it. The row is locked, and the caller saves it.

    Unless `jittered`, that takes in an instant which has come, and waits out its jitter.
    """
    if row.fire_at is None:
        return
    try:
        timing = row.definition.timing(row.name)
    except ValueError:
        return  # A broken definition has no instants.
    plan = (timing if jittered else replace(timing, offset=timedelta())).skip(
        reason, row.next_at, now
    )
    runs.record([runs.skipped(row.name, skip, now) for skip in plan.skips])
    row.next_at = plan.next_at
    row.fire_at = now if row.run_requested else plan.next_at + timing.offset


@db.transactional
def set_paused(name: str, paused: bool) -> bool:
    row = db.rows(Schedule).select_for_update().filter(name=name, paused=not paused).first()
    if row is None:
        return False
    if not paused:
        # It counts from this moment, even if no replica saw the instants of the pause go by.
        pass_over(row, "paused", db.now())
    row.paused = paused
    db.update_each([row], ["paused", *STATE])
    return True


@db.retried
def request_run(name: str) -> bool:
    """Have a replica run it once, under the same lease, leaving the cursor where it is."""
    runnable = db.rows(Schedule).filter(name=name, fire_at__isnull=False)
    return bool(runnable.update(run_requested=True, fire_at=db.now()))
