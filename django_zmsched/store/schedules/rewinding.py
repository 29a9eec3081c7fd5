"""After the database's clock was ahead and has gone back, cursors lie in the future.

A cursor never goes back, since some of the instants behind it have run. But those that the step
passed over are on record as missed, and that record serves as a second cursor until they are gone.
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
    """Have the schedules whose history lies ahead of the clock looked at."""
    now = db.now()
    names = list(recorded_ahead(now).values_list("name", flat=True).distinct())
    for some in db.slices(names):
        _revive(some, now)


@db.transactional
def _revive(names: Sequence[str], now: datetime) -> None:
    rows = list(db.lock_available(db.rows(Schedule).filter(name__in=names, fire_at__gt=now)))
    for row in rows:
        row.fire_at = now
        if row.every:  # It has no fixed instants, so none can come twice.
            row.next_at = min(row.next_at, now + row.every)
    db.update_each(rows, ["next_at", "fire_at"])


def missed_early(rows: Iterable[Schedule], now: datetime) -> dict[str, list[Run]]:
    """By name, the records of missed instants that were written before those had all come."""
    names = [row.name for row in rows if row.cron and row.next_at > now]
    early = db.rows(Run).filter(name__in=names, outcome="missed", finished_at__gt=now)
    found: dict[str, list[Run]] = {}
    for run in early.order_by("scheduled_for"):
        found.setdefault(run.name, []).append(run)
    return found


def still_open(records: list[Run], timing: Timing, now: datetime) -> Run | None:
    """The first whose instants can be fired without reaching one that has run."""
    ends = ((run, timing.after(run.through or run.scheduled_for)) for run in records)
    return next((run for run, end in ends if end + timing.offset > now), None)


def shorten(record: Run, timing: Timing, next_at: datetime) -> bool:
    """Take out the instants before `next_at`, which have records of their own now.

    Returns whether any are left.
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
