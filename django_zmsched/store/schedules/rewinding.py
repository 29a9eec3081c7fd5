"""Keeps schedules firing after the database's clock has jumped ahead and then been set back.

A schedule's `next_at` is then far in the future. It cannot be moved back, since some instants
before it have already run and would run twice. But the instants that the jump skipped were recorded
in `Run` rows as `missed`, so the scheduler reads those rows and fires each instant when it is due.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime

from django.db.models import QuerySet

from ...models import Run, Schedule
from ...triggers.timing import Timing
from .. import clock_steps, db


def recorded_ahead(now: datetime) -> QuerySet[Run]:
    return db.rows(Run).filter(finished_at__gt=now + clock_steps.SMALLEST)


def revive() -> None:
    """Make a schedule due now if it has runs dated in the future, so that it is looked at again."""
    now = db.now()
    names = list(recorded_ahead(now).values_list("name", flat=True).distinct())
    for some in db.slices(names):
        _revive(some, now)


def revive_waiting() -> None:
    """Make a schedule due now if its instants wait for a job. No run shows that it looked ahead.

    It reads the whole table, so it is for a replica's start and for a step of the clock.
    """
    now = db.now()
    waiting = db.rows(Schedule).filter(owed__isnull=False, paused=False, fire_at__gt=now)
    for some in db.slices(list(waiting.values_list("name", flat=True))):
        _revive(some, now)


@db.transactional
def _revive(names: Sequence[str], now: datetime) -> None:
    rows = list(db.lock_available(db.rows(Schedule).filter(name__in=names, fire_at__gt=now)))
    for row in rows:
        row.fire_at = now
        if row.every:
            # An interval schedule has no fixed instants that could fire twice, so its `next_at` can
            # safely be moved back.
            row.next_at = min(row.next_at, max(now, row.starts_at or now) + row.every)
    db.update_each(rows, ["next_at", "fire_at"])


def missed_early(rows: Iterable[Schedule], now: datetime) -> dict[str, list[Run]]:
    """Return, by schedule, the records of missed instants that are dated in the future."""
    names = [row.name for row in rows if not row.every and row.next_at > now]
    early = db.rows(Run).filter(name__in=names, outcome="missed", finished_at__gt=now)
    found: dict[str, list[Run]] = {}
    for run in early.order_by("scheduled_for"):
        found.setdefault(run.name, []).append(run)
    return found


def still_open(records: list[Run], timing: Timing, now: datetime) -> Run | None:
    """Return the first record of missed instants that may still have an instant to fire.

    That is so until the instant that follows its last one comes due. Returns None if there is none.
    """
    ends = ((run, timing.after(run.through or run.scheduled_for)) for run in records)
    return next((run for run, end in ends if end + timing.offset > now), None)


def shorten(record: Run, timing: Timing, next_at: datetime) -> bool:
    """Remove the instants before `next_at` from a record of missed instants.

    Those instants now have `Run` rows of their own. Returns whether the record has any left.
    """
    last = record.through or record.scheduled_for
    own = db.rows(Run).filter(pk=record.pk)
    if next_at > last:
        own.delete()
        return False
    if next_at > record.scheduled_for:
        [rest] = timing.skip("missed", next_at, last + timing.offset).skips
        own.update(scheduled_for=next_at, count=rest.instants)
    return True
