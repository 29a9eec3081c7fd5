"""Fires cluster schedules: those of the code, durable ones and stored ones, in one transaction."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from django.db import Error

from ... import conf, payloads
from ...common.logs import logger
from ...declare.jobspec import JobSpec
from ...declare.prepared import Prepared, prepare
from ...declare.registry import Registry
from ...enqueueing import api
from ...exceptions import InvalidPayload
from ...execution.context import firing_id
from ...execution.observers import Skipped
from ...models import Run, Schedule
from ...store import db
from ...store.jobs import inserts
from ...store.schedules import cursors, rewinding, runs
from ...store.schedules.leases import LeaseStore
from ...triggers.timing import Busy, Plan, Timing


@dataclass
class Fired:
    """What a committed firing leaves to do."""

    #: Runs to start here. Their leases are held.
    starts: list[Run] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    #: The next instant of each schedule that was looked at.
    cursors: dict[str, datetime] = field(default_factory=dict)
    store_errors: dict[str, BaseException] = field(default_factory=dict)
    advanced: bool = False
    #: A monotonic time from before the leases were asked for.
    asked_at: float = field(default_factory=time.monotonic)


def release(leases: LeaseStore, name: str, holder: str) -> None:
    try:
        leases.release(name, holder)
    except Error:
        raise
    except BaseException:
        logger.exception("The lease of %s could not be released, and will run out", name)


def _place(name: str, of: JobSpec | Schedule) -> dict[str, Any]:
    return {"queue": conf.route(name) or of.queue, "priority": of.priority}


@dataclass
class Firing:
    registry: Registry
    leases: LeaseStore
    holder: str
    lease: float

    def fire(
        self, due: Collection[cursors.Due], by: datetime, running: Collection[str], recovering: bool
    ) -> Fired:
        """`running` names the schedules that have a run in this process."""
        self._running, self._recovering = running, recovering
        # A few at a time when they start here, so that a crowd of them spreads over the replicas.
        most = db.BATCH // 2 if all(each.job_name for each in due) else 25
        return self._fire(due, by, most)

    @db.transactional
    def _fire(self, due: Collection[cursors.Due], by: datetime, most: int) -> Fired:
        self._fired, self._records = Fired(), list[Run]()
        rows, self._now = cursors.take(due, by, most), db.now()
        self._jobs: list[tuple[Schedule, Run, Prepared]] = []
        last_runs, last_jobs = cursors.last_runs(rows), cursors.last_jobs(rows)
        missed_early = rewinding.missed_early(rows, self._now)
        for row in rows:
            before = row.fire_at
            try:
                timing = row.definition.timing(row.name)
                with self._rewound(row, timing, missed_early.get(row.name, [])):
                    if row.job_name:
                        self._fire_durable(
                            row, timing, last_jobs.get(row.id), last_runs.get(row.id)
                        )
                    else:
                        self._fire_here(row, timing, last_runs.get(row.id))
            except (ValueError, OverflowError) as error:
                self._break(row, error)
            self._fired.cursors[row.name] = row.next_at
            self._fired.advanced |= row.fire_at != before
        if self._jobs:
            ids = inserts.insert_chunk([prepared for _, _, prepared in self._jobs])
            for (row, run, _), id in zip(self._jobs, ids, strict=True):
                row.last_job_id = run.job_id = UUID(id)
                row.last_run_id = run.id if run.manual else None  # Only such a run is read again.
        runs.record(self._records)
        cursors.save(rows)
        return self._fired

    @contextmanager
    def _rewound(self, row: Schedule, timing: Timing, missed: list[Run]) -> Iterator[None]:
        """Within the block, the cursor is that of the instants which a clock's step skipped."""
        if (record := rewinding.still_open(missed, timing, self._now)) is None:
            yield
            return
        cursor, row.next_at = row.next_at, record.scheduled_for
        row.fire_at = row.next_at + timing.offset
        try:
            yield
            if not rewinding.shorten(record, timing, row.next_at):
                row.fire_at = self._now  # For another record, or else to wait for the real cursor.
        finally:
            row.next_at = cursor

    def _plan(self, row: Schedule, timing: Timing, busy: Busy | None) -> Plan:
        if row.paused:
            return timing.skip("paused", row.next_at, self._now)
        if row.owed:
            return timing.plan_owed(row.owed_instants, row.next_at, self._now, busy)
        start = row.next_at + timing.offset
        if row.fire_at and row.fire_at > start and not row.run_requested:
            # It was waiting out a longer offset, and is late only from the end of that wait.
            timing = replace(timing, tolerance=timing.tolerance + (row.fire_at - start))
        return timing.plan(row.next_at, self._now, busy)

    def _fire_durable(
        self, row: Schedule, timing: Timing, busy: Busy | None, last: Run | None
    ) -> None:
        if (spec := self.registry.jobs.get(row.job_name)) and spec.handler.overlaps:
            busy = None
        elif busy and last and last.job_id == row.last_job_id:
            busy = busy._replace(manual=last.manual)
        plan = self._plan(row, timing, busy)
        occupied = busy is not None and busy.until is None
        instant = plan.fire or (self._now if row.run_requested and not occupied else None)
        prepared = instant and self._prepare(row, timing.local(instant))
        self._advance(row, timing, plan, occupied)
        if instant and prepared:
            run = self._record(row, timing, plan, "enqueued", finished_at=self._now)
            self._jobs.append((row, run, prepared))
        if row.fire_at and row.fire_at <= self._now:
            # It is catching up. The next instant waits for this job, whose end wakes no scheduler.
            row.fire_at = self._now + timedelta(seconds=0.1 if instant else 1)

    def _prepare(self, row: Schedule, instant: datetime) -> Prepared:
        arguments = payloads.decode(row.payload_json)
        if not isinstance(arguments, dict):
            raise ValueError("the payload must be a dict of arguments by name")
        if not isinstance(arguments, payloads.Noted):  # So that they are not dumped a second time.
            arguments = payloads.Noted(arguments, {})
        spec = self.registry.jobs.get(row.job_name)
        options = {"correlation_id": firing_id(row.name, instant), "expires": row.expires}
        given: dict[str, Any] = {option: value for option, value in options.items() if value}
        if spec is None:
            given |= _place(row.job_name, row)
        try:
            prepared = prepare(spec.name if spec else row.job_name, spec, arguments, given)
        except InvalidPayload:
            # Newer code may have saved it. If no replica takes it, the job ends as invalid-payload.
            prepared = prepare(
                row.job_name, None, arguments, given | _place(row.job_name, spec or row)
            )
        # In UTC: in a zone, Python adds to the wall time, and forgets which of two it was.
        start = instant.astimezone(UTC) + row.definition.timing(row.name).offset
        prepared.due_at = min(self._now, start)
        prepared.options["scheduled_for"] = instant
        if not row.stored:
            prepared.options["schedule"] = row.name
        return api.unattended(prepared)

    def _fire_here(self, row: Schedule, timing: Timing, last: Run | None) -> None:
        here, held = row.name in self._running, False
        if last and last.finished_at is None and not here:
            if self._recovering:
                return  # Its replica may have died in the outage, and then no instant overlapped.
            # Whoever gets the lease knows that the run has lost it, and ends it if no fence holds.
            held, old = self._acquire(row.name), runs.active().filter(pk=last.pk)
            if held and runs.lose(old, "its lease was taken over", self._now):
                last.outcome, last.finished_at = "lost", self._now
        busy = Busy(last.started_at or self._now, last.finished_at, last.manual) if last else None
        if here:
            busy = busy._replace(until=None) if busy else Busy(self._now, None)
        elif last and last.outcome == "lost" and last.finished_at:
            busy = None  # Nobody knows when it ended, so no instant is skipped for its sake.

        plan = self._plan(row, timing, busy)
        occupied = busy is not None and busy.until is None
        instant = plan.fire or (self._now if row.run_requested and not occupied else None)
        if instant is None:
            if held:
                release(self.leases, row.name, self.holder)
        elif held or self._acquire(row.name):
            run = self._record(row, timing, plan, "running", started_at=self._now)
            row.last_run_id = run.id
            self._fired.starts.append(run)
        else:
            # The cursor stays, so the instant runs if the lease comes free within the tolerance.
            self._fired.skipped.append(Skipped(row.name, timing.local(instant), "lease-not-held"))
            return
        self._advance(row, timing, plan, occupied)

    def _record(
        self, row: Schedule, timing: Timing, plan: Plan, outcome: str, **times: datetime
    ) -> Run:
        run = runs.new(row.name, plan.fire or self._now, outcome, replica=self.holder, **times)
        run.manual = not plan.fire
        run.remark = "late" if timing.is_late(run.scheduled_for, self._now) else None
        self._records.append(run)
        return run

    def _acquire(self, name: str) -> bool:
        try:
            return self.leases.acquire(name, self.holder, timedelta(seconds=self.lease))
        except Error:
            raise
        except BaseException as error:
            # A store that is down must not stop the schedules that need none.
            self._fired.store_errors[name] = error
            return False

    def _advance(self, row: Schedule, timing: Timing, plan: Plan, occupied: bool) -> None:
        for skip in plan.skips:
            self._records.append(runs.skipped(row.name, skip, self._now))
            self._fired.skipped.append(
                Skipped(row.name, timing.local(skip.first), skip.reason, skip.instants)
            )
        if row.run_requested and occupied:
            refused = runs.new(row.name, self._now, "still-running", finished_at=self._now)
            refused.manual = True
            self._records.append(refused)
        row.next_at, row.run_requested, row.run_requested_at = plan.next_at, False, None
        if plan.owed is not None:
            row.owed_instants = plan.owed
        cursors.aim(row, timing)
        if occupied and row.every and row.fire_at and row.fire_at <= self._now:
            # It waits for a run, and is not overdue.
            row.fire_at = self._now + timedelta(seconds=1)

    def _break(self, row: Schedule, error: Exception) -> None:
        """A stored definition that cannot be used stays broken until somebody saves it."""
        if not row.stored:
            raise error
        row.error, row.fire_at, row.run_requested = str(error)[:1000], None, False
        logger.error("Schedule %r is broken, and will not fire: %s", row.name, row.error)
