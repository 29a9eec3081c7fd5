"""Finds due schedules, advances their `next_at`, and pauses or runs them for an operator."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from ...models import Schedule
from ...models.schedules import STORED
from ...triggers.timing import Timing
from .. import db
from ..bookmarks import indexes, looks
from . import predecessors, runs, skips
from .attendance import Attendance

STATE = [
    *("next_at", "fire_at", "owed", "keeps_owed", "run_requested", "run_requested_at"),
    *("last_run_id", "last_job_id", "error"),
]


class Due(NamedTuple):
    id: int
    name: str
    fingerprint: str
    job_name: str


def next_look(ignored: Collection[str], after: datetime | None) -> tuple[datetime, datetime | None]:
    """Return the database's time, and the earliest `fire_at` of any schedule.

    It leaves out schedules whose fingerprint is in `ignored`, and times up to `after`, if given.
    """
    where, params = "fire_at IS NOT NULL", []
    if marks := looks.look(indexes.FOR_SCHEDULES):
        if (first := marks.earliest(indexes.FIRING)) is None:
            return db.now(), None
        where, params = "fire_at >= %s", [first]
    if after:
        where, params = "fire_at > %s", [db.stored_instant(after)]
    if ignored:
        where += f" AND fingerprint NOT IN ({', '.join(['%s'] * len(ignored))})"
    query = f"SELECT fire_at FROM {Schedule._meta.db_table} WHERE {where} ORDER BY fire_at LIMIT 1"
    now, fire_at = db.now_and(f"({query})", params=[*params, *ignored])
    return now, fire_at


def due(now: datetime, ignored: Collection[str]) -> list[Due]:
    rows = db.rows(Schedule).filter(fire_at__lte=now).exclude(fingerprint__in=ignored)
    rows = rows.filter(looks.past_the_dead(indexes.FIRING, shelf=indexes.FOR_SCHEDULES))
    # Read twice what one replica takes at a time, so that a second replica has work too.
    return list(map(Due._make, rows.order_by("fire_at").values_list(*Due._fields)[: 2 * db.BATCH]))


def take(candidates: Collection[Due], now: datetime, most: int) -> list[Schedule]:
    """Lock the schedules that are still due. `save` must advance them in the same transaction.

    This is why no instant starts twice. A slower replica that saw the same row as due finds it
    either locked or no longer due.
    """
    seen = {each.id: each.fingerprint for each in candidates}
    still_due = db.lock_available(db.rows(Schedule).filter(pk__in=seen, fire_at__lte=now))
    return [row for row in still_due[:most] if row.fingerprint == seen[row.id]]


def save(rows: list[Schedule]) -> None:
    db.update_each(rows, STATE)


@db.retried
def set_aside(due: Due, why: str) -> None:
    """Stop firing a broken schedule, until the code or a user writes its definition again."""
    row = db.rows(Schedule).filter(pk=due.id, fingerprint=due.fingerprint)
    if due.fingerprint not in STORED:
        # No code has this fingerprint, so `definitions.sync` will rewrite the row from the code.
        row.update(fingerprint="damaged")
    else:
        row.update(error=why, fire_at=None, run_requested=False)


def aim(row: Schedule, timing: Timing, next_at: datetime | None = None) -> None:
    """Set `fire_at` to the earliest time at which the schedule has something to run.

    That is its next instant, an instant left over from before a pause or a redefinition, or a run
    requested by hand. If `next_at` is given, it is used in place of `row.next_at`.
    """
    owed = [] if row.paused else row.owed_instants
    asked = [row.run_requested_at or db.now()] if row.run_requested else []
    row.fire_at = min([(next_at or row.next_at) + timing.offset, *owed, *asked])


def account(row: Schedule, now: datetime, skip_as: str = "", *, changed: bool = False) -> None:
    """Move `next_at` past the instants that are due. The caller locks and saves the row.

    They are recorded with the outcome `skip_as`. Without one, those that `catch_up` keeps are owed.
    If the schedule is being `changed`, instants that still wait out their jitter count as due.
    """
    if row.fire_at is None:
        return
    try:
        timing = row.definition.timing(row.name)
    except (ValueError, OverflowError):
        return  # A broken definition has no instants.
    due = replace(timing, offset=timedelta()) if changed else timing
    if (start := row.next_at + due.offset) <= now:
        last, attendance = predecessors.of_each([row])[row.id].that_counts(row, {}), Attendance(now)
        if skip_as:
            remark = "redefined" if skip_as == "missed" else None
            plan = due.skip(skip_as, row.next_at, now, remark)
        else:
            plan = skips.settle(row, due, last, attendance)
        periods = list(skips.hindrances(row, start, last, attendance))
        runs.record(list(skips.records(row.name, due, plan.skips, last, periods, now)))
        row.next_at, row.owed_instants = plan.next_at, [*row.owed_instants, *(plan.owed or ())]
    aim(row, timing)


@db.transactional
def set_paused(name: str, paused: bool) -> bool:
    """Pause or resume a schedule. Returns False if there was nothing to change.

    The pause covers the instants between the two calls, whether or not a replica saw them.
    """
    row = db.rows(Schedule).select_for_update().filter(name=name, paused=not paused).first()
    if row is None:
        return False
    row.paused = paused
    account(row, db.now(), "" if paused else "paused")
    db.update_each([row], ["paused", *STATE])
    return True


@db.transactional
def request_run(name: str) -> bool:
    """Have a replica run the schedule once now, without affecting its regular instants."""
    row = db.rows(Schedule).select_for_update().filter(name=name).defer("payload_json").first()
    if row is None or row.fire_at is None:
        return False
    if not row.run_requested:
        row.run_requested, row.run_requested_at = True, (now := db.now())
        row.fire_at = min(row.fire_at, now)
        db.update_each([row], ["run_requested", "run_requested_at", "fire_at"])
    return True
