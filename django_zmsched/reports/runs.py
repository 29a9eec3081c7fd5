"""Finds the runs of schedules, and says what became of each and why."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Case, CharField, F, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from ..models import Job, Run, Schedule
from ..store import db
from . import causes, jobs, words

#: A run that enqueued a job can be filtered by what became of that job. This maps each such outcome
#: to the filter that selects the jobs.
OF_JOBS = {
    "waiting": Q(state="pending", waits_for__isnull=False),
    "retrying": Q(state="pending", waits_for=None, attempts__gt=0),
    "dead": jobs.in_state("dead"),
    "cancelled": jobs.in_state("cancelled"),
}
_JOB_COLUMNS = ("state", "replica", "started_at", "finished_at")


def history() -> QuerySet[Any]:
    """Return all runs, each with an `ending`: its job's state or, with no job, its own outcome.

    Each also has its `schedule_id`, unless the schedule was deleted. Errors are left out, but for a
    lost run's, which is a sentence of ours and is given as `why_lost`.
    """
    finer = [When(OF_JOBS[each], then=Value(each)) for each in ("waiting", "retrying")]
    stands = Case(*finer, default="state", output_field=CharField())
    job = db.rows(Job).filter(pk=OuterRef("job_id")).values(stands=stands)
    ending = Coalesce(Subquery(job), "outcome", output_field=CharField())
    why_lost = Case(When(outcome="lost", then=F("error")))
    schedule = Subquery(db.rows(Schedule).filter(name=OuterRef("name")).values("pk"))
    more = {"ending": ending, "why_lost": why_lost, "schedule_id": schedule}
    return db.rows(Run).defer("error").annotate(**more)


def search(name: str, ending: str) -> QuerySet[Any]:
    """Find runs, newest first. `name` is a schedule's whole name, or else part of one."""
    found = history().order_by("-id")
    if name and any(db.rows(model).filter(name=name).exists() for model in (Schedule, Run)):
        found = found.filter(name=name).order_by("-scheduled_for")
    elif name:
        found = found.filter(jobs.containing("name", name))
    if ending in OF_JOBS:
        return found.filter(job_id__in=db.rows(Job).filter(OF_JOBS[ending]).values("pk"))
    if ending in ("done", "running"):
        return found.filter(outcome__in=[ending, "enqueued"], ending=ending)
    return found.filter(outcome=ending) if ending else found


class Link(NamedTuple):
    """Points to the page of a run or a job."""

    model: str
    id: UUID


@dataclass(frozen=True)
class Story:
    """A run from `history()`, with the rows that explain it. Those may have been pruned."""

    run: Any
    job: Job | None = None
    #: The run or job that kept the instant from running.
    blocker: Run | Job | None = None

    @property
    def link(self) -> Link | None:
        if self.blocker is None:
            return None
        return Link("job" if isinstance(self.blocker, Job) else "run", self.blocker.id)

    @property
    def tone(self) -> str:
        late = self.run.remark == "late" and self.run.ending == "done"
        return "late" if late else str(self.run.ending)

    @property
    def _work(self) -> Any:
        """Return the row that says where and when the work was done, or None if none does."""
        if self.run.job_id:
            # Until a job starts, its replica is at most the one that sends it to a broker.
            return self.job if self.job and (self.job.started_at or self.job.finished_at) else None
        return self.run if self.run.started_at else None

    @property
    def replica(self) -> str:
        return (self._work.replica or "") if self.started_at else ""

    @property
    def started_at(self) -> datetime | None:
        return self._work.started_at if self._work else None

    @property
    def finished_at(self) -> datetime | None:
        return self._work.finished_at if self._work else None

    @property
    def why(self) -> str:
        """Explain how the run ended, or return "" if it needs no explanation."""
        run, sentences = self.run, []
        if run.remark == "late":
            delay = words.span((run.started_at or run.finished_at) - run.scheduled_for)
            sentences += [_("It fired %s after its instant.") % delay, causes.hindrance(run.cause)]
        return " ".join(filter(None, [*sentences, self._ending()]))

    def _ending(self) -> str:
        run = self.run
        match run.ending:
            case "missed":
                return self._why_missed()
            case "still-running":
                return self._why_blocked()
            case "lost":
                told = f"{capfirst(run.why_lost)}." if run.why_lost else _("It was cut short.")
                return causes.loss(run) or told
            case "timed-out":
                return f"{_('The handler outlasted its timeout.')} {causes.loss(run)}".strip()
            case "running" if run.job_id and not self.started_at:
                return _("Its job is claimed by a replica, and has yet to start.")
        return {
            "failed": _("The handler raised an error."),
            "paused": _("Skipped, because the schedule was paused."),
            "pending": _("Its job is waiting to run."),
            "waiting": _("Its job is a workflow that has begun, and now sleeps or waits."),
            "published": _("Its job is published to the broker, and not yet picked up."),
            "retrying": _("Its job has failed, and is being retried."),
            "dead": _("Its job was enqueued, and is dead."),
            "cancelled": _("Its job was enqueued, and was cancelled or expired."),
            "enqueued": _("Its job has finished, and has since been pruned."),
        }.get(run.ending, "")

    def _why_missed(self) -> str:
        cause = causes.hindrance(self.run.cause)
        if self.run.remark == "redefined":
            changed = _("It had not started when the schedule was changed or deleted.")
            return f"{cause} {changed}".strip()
        if self.run.remark == "overtaken":
            return cause or _("It had not started when a later instant came, which took its place.")
        return cause or _("No replica could start it within the tolerance.")

    def _why_blocked(self) -> str:
        if self.run.cause and self.run.cause.kind == "job":
            return _("Skipped, because the job of an earlier run had not finished.")
        loss = self.blocker.loss if isinstance(self.blocker, Run) else None
        if loss and loss.kind == "died" and loss.since and loss.since < self.run.finished_at:
            text = _(
                "Skipped, because the run before it still held the lease. That run's replica "
                "had its last beat at %s, and then died or lost touch with the database."
            )
            return text % words.stamp(loss.since)
        return _("Skipped, because the run before it had not ended.")


def stories(found: Iterable[Any]) -> list[Story]:
    """Add to runs from `history()` their jobs and what blocked them, in two queries for all."""
    listed = [(run, run.cause and run.cause.id) for run in found]
    blockers = {id for _run, id in listed if id}
    own = {run.job_id for run, _id in listed if run.job_id}
    jobs = _by_id(db.rows(Job).only(*_JOB_COLUMNS), own | blockers)
    rows = jobs | _by_id(db.rows(Run).defer("error"), blockers - jobs.keys())
    return [Story(run, jobs.get(run.job_id), rows.get(id)) for run, id in listed]


def _by_id(rows: QuerySet[Any], ids: Collection[UUID]) -> dict[UUID, Any]:
    return {row.pk: row for some in db.slices([*ids]) for row in rows.filter(pk__in=some)}


def last(schedules: QuerySet[Schedule]) -> dict[str, Story]:
    """Return the last run of each of these schedules that has one, by its name."""
    own = db.rows(Run).filter(name=OuterRef("name")).order_by("-scheduled_for").values("pk")
    ids = [id for id in schedules.values_list(Subquery(own[:1]), flat=True) if id]
    return {each.run.name: each for each in stories(_by_id(history(), ids).values())}
