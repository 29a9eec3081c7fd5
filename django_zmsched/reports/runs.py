from typing import Any

from django.db.models import Case, CharField, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce
from django.utils.translation import gettext as _

from ..models import Job, Run, Schedule
from ..store import db
from . import jobs, words

_RETRYING = Q(state="pending", attempts__gt=0)
#: A run that enqueued a job can be filtered by what became of that job. This maps each such outcome
#: to the filter that selects the jobs.
OF_JOBS = {
    "retrying": _RETRYING,
    "dead": jobs.in_state("dead"),
    "cancelled": jobs.in_state("cancelled"),
}


def history() -> QuerySet[Any]:
    """Return all runs, each with an `ending`: its job's state or, with no job, its own outcome."""
    stands = Case(
        When(_RETRYING, then=Value("retrying")), default="state", output_field=CharField()
    )
    job = db.rows(Job).filter(pk=OuterRef("job_id")).values(stands=stands)
    ending = Coalesce(Subquery(job), "outcome", output_field=CharField())
    return db.rows(Run).defer("error").annotate(ending=ending)


def search(name: str, ending: str) -> QuerySet[Any]:
    """Find runs, newest first. `name` is a schedule's whole name, or else part of one."""
    found = history().order_by("-id")
    if name and db.rows(Run).filter(name=name).exists():
        found = found.filter(name=name).order_by("-scheduled_for")
    elif name:
        found = found.filter(jobs.containing("name", name))
    if ending in OF_JOBS:
        return found.filter(job_id__in=db.rows(Job).filter(OF_JOBS[ending]).values("pk"))
    if ending in ("done", "running"):
        return found.filter(outcome__in=[ending, "enqueued"], ending=ending)
    return found.filter(outcome=ending) if ending else found


def last(schedules: QuerySet[Schedule]) -> dict[str, tuple[str | None, str | None]]:
    """Map each schedule's name to its last run's `outcome` and `ending`, in a single query."""
    own = history().filter(name=OuterRef("name")).order_by("-scheduled_for")
    columns = [Subquery(own.values(each)[:1]) for each in ("outcome", "ending")]
    return {name: (outcome, end) for name, outcome, end in schedules.values_list("name", *columns)}


def why(run: Any) -> str:
    """Explain in a sentence how a run ended, or return "" if it needs no explanation."""
    text = {
        "failed": _("The handler raised an error."),
        "timed-out": _("The handler outlasted its timeout."),
        "lost": _("Its replica died, or lost the lease, during the run."),
        "missed": {
            "overtaken": _("It had not started when a later instant came, which took its place."),
            "redefined": _("It had not started when the schedule was changed."),
        }.get(run.remark, _("No replica could start it within the tolerance.")),
        "still-running": _("Skipped, because the run before it had not ended."),
        "paused": _("Skipped, because the schedule was paused."),
        "pending": _("Its job was enqueued, and has not started."),
        "retrying": _("Its job has failed, and is being retried."),
        "dead": _("Its job was enqueued, and is dead."),
        "cancelled": _("Its job was enqueued, and was cancelled or expired."),
        "enqueued": _("Its job has finished, and has since been pruned."),
    }.get(run.ending, "")
    if run.remark == "late":
        delay = words.span((run.started_at or run.finished_at) - run.scheduled_for)
        text = f"{_('It fired %s after its instant.') % delay} {text}".strip()
    return text
