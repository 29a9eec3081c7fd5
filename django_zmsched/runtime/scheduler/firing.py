"""Fires due cluster schedules in one transaction, by starting their runs or enqueueing jobs."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db import Error

from ...common.logs import logger
from ...declare.prepared import Prepared
from ...declare.registry import Registry
from ...execution.context import firing_id
from ...execution.observers import Skipped
from ...models import Run, Schedule
from ...models.schedules import Cause
from ...store import db
from ...store.jobs import inserts
from ...store.schedules import cursors, predecessors, rewinding, runs, skips
from ...store.schedules.attendance import Attendance
from ...store.schedules.leases import LeaseStore
from ...store.schedules.predecessors import Predecessor
from ...triggers.timing import Busy, Plan, Timing
from . import preparing
from .lapses import Lapses


@dataclass
class Fired:
    """The result of one `fire()` transaction, including what to do after it has committed."""

    #: The rows to insert: a `Run` for each instant that runs or is skipped, and the new jobs.
    records: list[Run] = field(default_factory=list)
    jobs: list[tuple[Schedule, Run, Prepared]] = field(default_factory=list)
    #: The runs to start in this process, whose leases it now holds.
    starts: list[Run] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    #: The next instant of each schedule that was looked at.
    cursors: dict[str, datetime] = field(default_factory=dict)
    store_errors: dict[str, BaseException] = field(default_factory=dict)
    advanced: bool = False
    #: A monotonic time from before the leases were requested. Their expiry is counted from it.
    asked_at: float = field(default_factory=time.monotonic)


def release(leases: LeaseStore, name: str, holder: str) -> None:
    try:
        leases.release(name, holder)
    except Error:
        raise
    except BaseException:
        logger.exception("The lease of %s could not be released, and will run out", name)


class Firer(NamedTuple):
    """A snapshot of the replica that is firing the schedules."""

    registry: Registry
    leases: LeaseStore
    name: str
    lease: float
    #: The schedules that have a run in this process.
    running: Collection[str]
    #: Those of them whose run has ended, and is yet to be recorded.
    ended: Collection[str]
    #: Whether an outage has just ended, so that no other replica counts as dead yet.
    recovering: bool
    lapses: Lapses


class _Turn(NamedTuple):
    """A schedule whose row is locked, with what is needed to decide whether it fires now."""

    row: Schedule
    timing: Timing
    now: datetime
    #: The `Run` row, if any, of instants that were recorded as missed only because the database's
    #: clock was wrongly ahead. Now that it has been set back, they are to be fired after all.
    gap: Run | None
    last: Predecessor
    attendance: Attendance
    lapses: Lapses

    @property
    def first(self) -> datetime:
        """The earliest instant that has been neither run nor recorded as skipped."""
        return self.gap.scheduled_for if self.gap else self.row.next_at

    def hindrances(self, instant: datetime) -> list[Cause]:
        """Return the known periods, from this instant on, in which the schedule could not fire."""
        start = instant + self.timing.offset
        recorded = skips.hindrances(self.row, start, self.last, self.attendance)
        return [*recorded, *self.lapses.of(self.row.name)]

    def plan_if_stranded(self) -> Plan | None:
        lapses = self.lapses.of(self.row.name)
        return skips.plan_if_stranded(self.row, self.timing, self.last, self.attendance, lapses)

    def put_off(self, kind: str) -> None:
        """Note why the schedule stays due, in case its instant is missed in the end."""
        self.lapses.refusals[self.row.name] = Cause(kind, self.first + self.timing.offset, self.now)


class _Choice(NamedTuple):
    """The decision for one due schedule: which instant to run, if any, and which to skip."""

    plan: Plan
    #: The instant to run, if any. For a manual "run now" request, it is the current time.
    instant: datetime | None
    #: Whether the schedule's last run or job is unfinished.
    occupied: bool


@db.transactional
def fire(firer: Firer, due: Collection[cursors.Due], by: datetime) -> Fired:
    """Lock the due schedules, record runs or enqueue jobs, and set each one's next instant."""
    fired = Fired()
    # Schedules that have their own handler run in the process that fires them. If any of those are
    # due, take only a few schedules, so that other replicas get a share of the runs.
    most = db.BATCH // 2 if all(each.job_name for each in due) else 25
    rows, now = cursors.take(due, by, most), db.now()
    lasts, attendance = predecessors.of_each(rows), Attendance(now, firer.lapses.here_since)
    missed_early = rewinding.missed_early(rows, now)
    for row in rows:
        before, last = row.fire_at, lasts[row.id].that_counts(row, firer.registry.jobs)
        try:
            timing = row.definition.timing(row.name)
            row.next_at = timing.bounded(row.next_at)  # In case the end was moved by hand.
            gap = rewinding.still_open(missed_early.get(row.name, []), timing, now)
            turn = _Turn(row, timing, now, gap, last, attendance, firer.lapses)
            decide = _enqueue if row.job_name else _start_here
            _advance(turn, decide(firer, turn, fired), fired)
        except (ValueError, OverflowError) as error:
            _break(row, error)
        fired.cursors[row.name] = row.next_at
        fired.advanced |= row.fire_at != before
    if fired.jobs:
        ids = inserts.insert_chunk([prepared for _, _, prepared in fired.jobs])
        for (row, run, _), id in zip(fired.jobs, ids, strict=True):
            row.last_job_id = run.job_id = UUID(id)
            # For a schedule that enqueues jobs, we need its last run later only if it was manual.
            row.last_run_id = run.id if run.manual else None
    runs.record(fired.records)
    cursors.save(rows)
    return fired


def _choose(turn: _Turn, busy: Busy | None) -> _Choice:
    row, timing, now, gap, *_ = turn
    start = turn.first + timing.offset
    if row.paused:
        plan = timing.skip("paused", turn.first, now)
    elif busy and (stranded := turn.plan_if_stranded()):
        plan = replace(stranded, owed=[*row.owed_instants, *(stranded.owed or ())])
    elif row.owed:
        if row.keeps_owed:
            timing = replace(timing, waits=True)
        plan = timing.plan_owed(row.owed_instants, turn.first, now, busy)
    elif row.fire_at and row.fire_at > start and not (row.run_requested or gap):
        # The row says to fire later than we would now, for instance because the schedule used to
        # have a longer jitter. Add the difference to the lateness that we tolerate, so that this
        # planned wait does not count as being late.
        patient = replace(timing, tolerance=timing.tolerance + (row.fire_at - start))
        plan = patient.plan(turn.first, now, busy)
    else:
        plan = timing.plan(turn.first, now, busy)
    occupied = busy is not None and busy.until is None
    instant = plan.fire or (now if row.run_requested and not occupied else None)
    return _Choice(plan, instant, occupied)


def _enqueue(firer: Firer, turn: _Turn, fired: Fired) -> _Choice:
    """Decide what to do for a due schedule that enqueues a job, and prepare the job if it fires."""
    if instant := (choice := _choose(turn, turn.last.busy)).instant:
        prepared = _prepare(firer, turn, instant)
        fired.records.append(run := _new_run(firer, turn, choice, "enqueued", finished_at=turn.now))
        fired.jobs.append((turn.row, run, prepared))
    return choice


def _prepare(firer: Firer, turn: _Turn, instant: datetime) -> Prepared:
    row, instant = turn.row, turn.timing.local(instant)
    prepared = preparing.job_of(row, firer.registry, firing_id(row.name, instant))
    # Add the offset in UTC. In another time zone Python would add it to the wall-clock time, which
    # gives the wrong instant when daylight saving time ends.
    start = instant.astimezone(UTC) + turn.timing.offset
    prepared.due_at = min(turn.now, start)
    schedule = None if row.stored else row.name
    prepared.options = prepared.options._replace(scheduled_for=instant, schedule=schedule)
    return inserts.unattended(prepared)


def _start_here(firer: Firer, turn: _Turn, fired: Fired) -> _Choice | None:
    """Decide what a due schedule with its own handler does now. None means to try again later."""
    row, timing, now, *_ = turn
    here, held, last = row.name in firer.running, False, turn.last.run
    if row.name in firer.ended:
        # The run's end is yet to be stored, as after an outage. It held up no instant since then.
        return None
    if last and last.finished_at is None and not here:
        if firer.recovering:
            # After an outage we cannot yet tell whether the last run is still going, so wait.
            turn.put_off("recovering")
            return None
        # If we can acquire the lease, the replica of the last run no longer holds it. Mark that run
        # as lost, unless its row is locked.
        if held := _acquire(firer, row.name, fired):
            runs.lose_for_absence(last, now)
            # Read it again, since a heartbeat may have marked it first.
            last.refresh_from_db(db.alias(), ["outcome", "finished_at"])
    busy = turn.last.busy
    if here:
        busy = Busy(last.started_at or now, None, last.manual) if last else Busy(now, None)

    choice = _choose(turn, busy)
    if choice.instant is None:
        if held:
            release(firer.leases, row.name, firer.name)
    elif held or _acquire(firer, row.name, fired):
        fired.records.append(run := _new_run(firer, turn, choice, "running", started_at=now))
        fired.starts.append(run)
        row.last_run_id, row.last_job_id = run.id, None
    else:
        # Leave the instant due, so that it still runs if the lease is freed before it is too late.
        fired.skipped.append(Skipped(row.name, timing.local(choice.instant), "lease-not-held"))
        turn.put_off("no-lease-store" if row.name in fired.store_errors else "lease-held")
        return None
    return choice


def _new_run(firer: Firer, turn: _Turn, choice: _Choice, outcome: str, **times: datetime) -> Run:
    instant = choice.plan.fire or turn.now
    run = runs.new(turn.row.name, instant, outcome, replica=firer.name, **times)
    run.manual = not choice.plan.fire
    if turn.timing.is_late(instant, turn.now):
        run.remark = "late"
        run.cause = skips.covering(instant + turn.timing.offset, turn.hindrances(instant))
    return run


def _acquire(firer: Firer, name: str, fired: Fired) -> bool:
    try:
        return firer.leases.acquire(name, firer.name, timedelta(seconds=firer.lease))
    except Error:
        raise
    except BaseException as error:
        # A lease store that is down must not stop the schedules that need no lease.
        fired.store_errors[name] = error
        return False


def _advance(turn: _Turn, choice: _Choice | None, fired: Fired) -> None:
    """Move the schedule past the instants just handled, and set when to look at it next."""
    row, timing, now, gap, *_ = turn
    reached = choice.plan.next_at if choice else turn.first
    if choice:
        _record_skips(turn, choice, fired)
        row.next_at = row.next_at if gap else reached
        row.run_requested, row.run_requested_at = False, None
        if choice.plan.owed is not None:
            row.owed_instants = choice.plan.owed
        cursors.aim(row, timing, reached)
        is_blocked = choice.occupied or (choice.instant and row.overlap != "allow")
        waits = (row.job_name and is_blocked) or (choice.occupied and row.every)
        if waits and row.fire_at and row.fire_at <= now:
            # The schedule is still due, but has to wait for its last run or job to end. Move
            # `fire_at` to when we will check again, so that it does not look overdue.
            row.fire_at = now + (timedelta(seconds=0.1) if choice.instant else _patience(turn))
            if timing.waits and (following := reached + timing.offset) > now:
                row.fire_at = min(row.fire_at, following)  # Or the pause would make that one late.
    elif gap:
        row.fire_at = reached + timing.offset
    if gap and not rewinding.shorten(gap, timing, reached):
        # The wrongly missed instants are all handled. Look again at once, in case there are more.
        row.fire_at = now


def _patience(turn: _Turn) -> timedelta:
    """Return how long to leave a schedule whose instant waits for its last run or job.

    Thousands may wait for weeks, so the pause grows with that job's age, from 1 to 30 seconds. It
    does not under a test's clock, where a job of any age ends between two ticks.
    """
    busy, age = turn.last.busy, timedelta()
    if turn.timing.waits and busy and busy.until is None and _has_real_clock():
        age = turn.now - busy.since
    return min(max(age / 100, timedelta(seconds=1)), timedelta(seconds=30))


def _has_real_clock() -> bool:
    return db.injected_now() is None


def _record_skips(turn: _Turn, choice: _Choice, fired: Fired) -> None:
    row, timing, now, *_ = turn
    missed = [skip.first for skip in choice.plan.skips if skip.reason == "missed"]
    periods = turn.hindrances(missed[0]) if missed else []
    fired.records += skips.records(row.name, timing, choice.plan.skips, turn.last, periods, now)
    for skip in choice.plan.skips:
        first = timing.local(skip.first)
        fired.skipped.append(Skipped(row.name, first, skip.reason, skip.instants))
    if row.run_requested and choice.occupied:
        refusal = {"finished_at": now, "manual": True, "cause": turn.last.as_cause}
        fired.records.append(runs.new(row.name, now, "still-running", **refusal))


def _break(row: Schedule, error: Exception) -> None:
    """Mark a stored schedule as broken, so that it does not fire until it is saved again.

    If the schedule is declared in the code instead, raise `error`.
    """
    if not row.stored:
        raise error
    row.error, row.fire_at, row.run_requested = str(error)[:1000], None, False
    logger.error("Schedule %r is broken, and will not fire: %s", row.name, row.error)
