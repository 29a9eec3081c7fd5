"""Gives skipped instants their causes, such as that no replica was running."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from ...models import Run, Schedule
from ...models.schedules import Cause
from ...triggers.bounds import TICK
from ...triggers.timing import Plan, Skip, Timing
from . import runs
from .attendance import Attendance
from .predecessors import Predecessor


def plan_if_stranded(
    row: Schedule,
    timing: Timing,
    last: Predecessor,
    attendance: Attendance,
    lapses: Sequence[Cause] = (),
) -> Plan | None:
    """Plan the instants that came while no replica was there to finish the last run or job.

    That run did not hold them up, so they are missed or owed, as `catch_up` says. Returns None if
    there are no such instants. The asking replica's `lapses` add the outages of the database.
    """
    if timing.waits:
        return None  # An instant waits for an unfinished job, whatever has held that up.
    start, busy = row.next_at + timing.offset, last.busy
    if row.every or not busy or not busy.since < start <= (busy.until or attendance.now):
        return None
    outages = [each for each in lapses if each.kind == "no-database"]
    absence = covering(start, outages) or attendance.absence(row, start, last.fired_at)
    if not (stranded := absence and last.stranded(absence, attendance)):
        return None
    assert stranded.until is not None
    before = timing.skip("still-running", row.next_at, (stranded.since or start) - TICK)
    if timing.catch_up == "none":
        during = timing.skip("missed", before.next_at, stranded.until)
    else:
        during = timing.settle(before.next_at, stranded.until, None)
    if during.next_at == before.next_at:
        return None
    return replace(during, skips=before.skips + during.skips)


def settle(row: Schedule, timing: Timing, last: Predecessor, attendance: Attendance) -> Plan:
    """Return a plan that moves past all due instants, and owes those that still have to run."""
    first = plan_if_stranded(row, timing, last, attendance) or Plan(row.next_at)
    busy = last.busy
    if last.run and last.run.finished_at is None and not attendance.is_running(last.run.replica):
        busy = None  # Nobody knows when a dead replica's run ended.
    rest = timing.settle(first.next_at, attendance.now, busy)
    owed = [*(first.owed or ()), *(rest.owed or ())]
    return Plan(rest.next_at, skips=first.skips + rest.skips, owed=owed)


def hindrances(
    row: Schedule, after: datetime, last: Predecessor, attendance: Attendance
) -> Iterator[Cause]:
    """Yield the periods since `after` in which, by the tables, no replica could fire a schedule."""
    if absence := attendance.absence(row, after, last.fired_at):
        yield absence
    if (run := last.run) and (loss := run.loss) and (loss.until or loss.kind == "released"):
        # The replica that asks was free to fire from its own start on.
        until = min(loss.until or attendance.now, attendance.here_since)
        if run.started_at and run.started_at < until:
            yield Cause("resting", run.started_at, until, run.replica, run.id)


def covering(start: datetime, periods: Sequence[Cause]) -> Cause | None:
    """Return the first of the periods that contains the time at which an instant was to start."""
    return next((each for each in periods if each.covers(start)), None)


def records(
    name: str,
    timing: Timing,
    skips: Sequence[Skip],
    last: Predecessor,
    periods: Sequence[Cause],
    now: datetime,
) -> Iterator[Run]:
    """Yield the runs that record these skips. Missed instants get one for each of their causes."""
    for skip in skips:
        if skip.reason == "missed":
            yield from (runs.skipped(name, *part, now) for part in _split(skip, timing, periods))
        else:
            blocker = last.as_cause if skip.reason == "still-running" else None
            yield runs.skipped(name, skip, blocker, now)


def _split(
    skip: Skip, timing: Timing, periods: Sequence[Cause]
) -> Iterator[tuple[Skip, Cause | None]]:
    while True:
        cause = covering(start := skip.first + timing.offset, periods)
        # The cause holds until its own end, or until a period begins that is listed before it.
        preferred = periods[: periods.index(cause)] if cause else periods
        ends = [each.since - TICK for each in preferred if each.since and each.since > start]
        end = min(filter(None, [*ends, cause.until if cause else None]), default=None)
        if end is None or end >= skip.last + timing.offset:
            yield skip, cause
            return
        plan = timing.skip(skip.reason, skip.first, end, skip.remark)
        yield plan.skips[0], cause
        skip = skip._replace(first=plan.next_at, instants=skip.instants - plan.skips[0].instants)
