"""Finds a schedule's last run or job, which its next instant must not overlap."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db.models import Exists, Max, OuterRef, Q
from django.db.models.functions import Coalesce

from ...declare.jobspec import JobSpec
from ...models import Job, Run, Schedule
from ...models.schedules import Cause
from ...triggers.timing import Busy
from .. import db
from .attendance import Attendance


class LastJob(NamedTuple):
    id: UUID
    name: str
    state: str
    replica: str | None
    enqueued_at: datetime
    next_attempt_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class Predecessor(NamedTuple):
    """A schedule's last run and last job. It has both after a manual run or a change of kind."""

    run: Run | None = None
    job: LastJob | None = None

    def that_counts(self, row: Schedule, jobs: Mapping[str, JobSpec]) -> "Predecessor":
        """Leave out what the schedule's next instant may overlap. `jobs` are those in the code."""
        run, job = self
        if run and run.started_at and run.finished_at is None:
            # This holds even if the schedule has since been put over a job.
            return Predecessor(run)
        if row.job_name:
            if job is None or overlaps(row, jobs):
                return Predecessor()
            return Predecessor(run if run and run.job_id == job.id else None, job)
        # The schedule was over a job. Wait for that job, unless it may never run for lack of code.
        if job and not job.finished_at and (job.state == "running" or job.name in jobs):
            return Predecessor(job=job)
        return Predecessor(run)

    @property
    def fired_at(self) -> datetime | None:
        run, job = self
        return job.enqueued_at if job else run.started_at if run else None

    @property
    def busy(self) -> Busy | None:
        """Return when it began and ended. It is None for a lost run, whose real end is unknown."""
        run, job = self
        if job:
            return Busy(job.enqueued_at, job.finished_at, bool(run and run.manual))
        if run is None or run.started_at is None or (run.outcome == "lost" and run.finished_at):
            return None
        return Busy(run.started_at, run.finished_at, run.manual)

    @property
    def as_cause(self) -> Cause | None:
        """Return it as the cause of the instants that it blocks."""
        if self.job:
            return Cause("job", id=self.job.id)
        return Cause("run", id=self.run.id) if self.run else None

    def stranded(self, absence: Cause, attendance: Attendance) -> Cause | None:
        """Return the part of an absence in which it was unfinished only for lack of a replica."""
        assert absence.until is not None
        run, job = self
        if job is None:
            unfinished = run and run.finished_at is None and not attendance.is_running(run.replica)
            return absence if unfinished else None
        if job.finished_at and job.finished_at <= absence.until:
            return None
        if job.state == "pending":
            # Until its next attempt, as at the end of a sleep, it would have waited in any case.
            since = max(job.next_attempt_at, absence.since or job.next_attempt_at)
            return replace(absence, since=since) if since < absence.until else None
        if absence.kind == "no-database":
            return absence  # However soon its handler returned, its end could not be stored.
        # A process that fires no schedules, such as a relay's worker, may have been running it.
        ran = job.started_at and job.started_at < absence.until
        return None if ran and (job.finished_at or attendance.is_running(job.replica)) else absence


def overlaps(row: Schedule, jobs: Mapping[str, JobSpec]) -> bool:
    """Whether the schedule's jobs may run side by side. An adopted task's do, unless it is told."""
    if row.overlap:
        return bool(row.overlap == "allow")
    return row.job_name in jobs and jobs[row.job_name].handler.adapter.overlaps


def of_each(rows: Sequence[Schedule]) -> dict[int, Predecessor]:
    """Return each schedule's predecessor, by the id of its row."""
    found = {}
    for some in db.slices(rows):
        ids = [row.last_run_id for row in some if row.last_run_id]
        runs = db.rows(Run).defer("error").in_bulk(ids)
        own = db.rows(Job).filter(pk__in=[row.last_job_id for row in some if row.last_job_id])
        jobs = {each[0]: LastJob(*each) for each in own.values_list(*LastJob._fields)}
        for row in some:
            found[row.id] = Predecessor(runs.get(row.last_run_id), jobs.get(row.last_job_id))
    return found


def latest_instants(names: Collection[str]) -> dict[str, datetime | None]:
    """Return the latest recorded instant of each name with runs. It is None if all were manual."""
    latest = Max(Coalesce("through", "scheduled_for"), filter=Q(manual=False))
    return dict(db.rows(Run).filter(name__in=names).values_list("name").annotate(at=latest))


def take_up_unfinished(rows: Mapping[str, Schedule]) -> None:
    """Point each row at any run or job that is unfinished under the name by which it is given.

    A row that is made anew, or merged from several, would otherwise overlap it.
    """
    job = db.rows(Job).filter(pk=OuterRef("job_id"), finished_at=None)
    unfinished = db.rows(Run).filter(Q(finished_at=None) | Exists(job), name__in=rows)
    for name, id, job_id in unfinished.order_by("id").values_list("name", "id", "job_id"):
        rows[name].last_run_id, rows[name].last_job_id = id, job_id
