"""Schedules, their runs and their leases."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.db.models import Case, CharField, Exists, OuterRef, QuerySet, Subquery, Value, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThan
from django.utils.translation import gettext as _

from .. import payloads
from ..declare import registry
from ..exceptions import InvalidPayload
from ..models import Job, Lease, Run, Schedule
from ..store import db
from ..triggers.timing import Timing
from . import words
from .replicas import Cluster

#: Work that has been due for longer than this is reported.
LATE = timedelta(minutes=1)


def upcoming(timing: Timing, first: datetime, count: int = 5) -> list[datetime]:
    instants = [first]
    while len(instants) < count:
        instants.append(timing.after(instants[-1]))
    return [timing.local(instant) for instant in instants]


def rows() -> QuerySet[Schedule]:
    """With a payload only if it is short."""
    short = Case(When(LessThan(Length("payload_json"), 2000), then="payload_json"))
    return db.rows(Schedule).defer("payload_json").annotate(short_payload=short).order_by("name")


def history() -> QuerySet[Any]:
    """Runs with their `ending`: the outcome, or that the job which they enqueued did not run."""
    job = db.rows(Job).filter(pk=OuterRef("job_id"))
    ends = [When(Exists(job.filter(state=end)), then=Value(end)) for end in ("dead", "cancelled")]
    ending = Case(*ends, default="outcome", output_field=CharField())
    return db.rows(Run).defer("error").annotate(ending=ending)


def last_outcomes(schedules: QuerySet[Schedule]) -> dict[str, str | None]:
    """In one query, for lists that are not paged."""
    own = history().filter(name=OuterRef("name")).order_by("-scheduled_for")
    return dict(schedules.values_list("name", Subquery(own.values("ending")[:1])))


@dataclass
class Summary:
    row: Schedule
    cluster: Cluster

    @cached_property
    def _timing(self) -> Timing | None:
        row = self.row
        try:
            # Not `row.definition`, which would fetch the payload.
            plain = Schedule(cron=row.cron, every=row.every, time_zone=row.time_zone)
            return plain.definition.timing(row.name)
        except (ValueError, OverflowError):
            return None

    @cached_property
    def _misfit(self) -> str:
        """Why the jobs of a stored schedule cannot run, now that the code has changed."""
        row = self.row
        if not row.stored:
            return ""
        if not (spec := registry.project().jobs.get(row.job_name)):
            elsewhere = any(row.job_name in r.serves.get("jobs", ()) for r in self.cluster.working)
            return "" if elsewhere else _("Its job %s is gone from the code.") % row.job_name
        try:
            if payload := row.short_payload if hasattr(row, "short_payload") else row.payload_json:
                spec.handler.check(payloads.decode(payload))
        except InvalidPayload as error:
            return _("Its payload no longer fits its job: %s.") % error
        return ""

    @cached_property
    def state(self) -> str:
        row = self.row
        if row.error or self._timing is None or self._misfit:
            return "broken"
        if not row.enabled:
            return "disabled"
        # With no replica running, our own code still tells whether it has gone.
        declared = row.name in self.cluster.declared or row.name in registry.project().schedules
        if not row.stored and not declared:
            return "inert"
        if row.paused:
            return "paused"
        return "overdue" if row.fire_at and self.cluster.now - row.fire_at > LATE else "active"

    @property
    def runnable(self) -> bool:
        return self.state not in ("broken", "disabled", "inert")

    @property
    def explanation(self) -> str:
        explanations: dict[str, str] = {
            "broken": _("Its definition cannot be used, so it does not fire. %s") % self.row.error,
            "disabled": _("The code declares it with enabled=False."),
            "inert": _("It is gone from the code. Its history and its pause are kept."),
            "paused": _("Instants are passed over until it is resumed."),
            "overdue": _("It is due, but has not fired. Is a replica running, or its lease held?"),
        }
        return self._misfit or explanations.get(self.state, "")

    @property
    def trigger(self) -> str:
        return _("every %s") % words.span(self.row.every) if self.row.every else self.row.cron

    @property
    def description(self) -> str:
        return words.describe(self.row.cron) if self._timing and not self.row.every else ""

    @property
    def cautions(self) -> list[str]:
        return words.cautions(self.row.cron) if self._timing and not self.row.every else []

    @property
    def next_at(self) -> datetime | None:
        return self.row.next_at if self.state in ("active", "overdue") else None

    @property
    def upcoming(self) -> list[datetime]:
        return upcoming(self._timing, self.next_at) if self._timing and self.next_at else []

    @cached_property
    def runs(self) -> list[Run]:
        """The most recent first."""
        return list(history().filter(name=self.row.name).order_by("-scheduled_for")[:15])


def why(run: Run) -> str:
    """What became of an instant, where its outcome does not say it all."""
    return {
        "failed": _("The handler raised an error."),
        "timed-out": _("The handler outlasted its timeout."),
        "lost": _("Its replica died, or lost the lease, during the run."),
        "missed": _("No replica could start it within the tolerance."),
        "still-running": _("Skipped, because the run before it had not ended."),
        "paused": _("Skipped, because the schedule was paused."),
        "dead": _("Its job was enqueued, and is dead."),
        "cancelled": _("Its job was enqueued, and was cancelled or expired."),
    }.get(getattr(run, "ending", run.outcome), "")


def lease_state(lease: Lease, now: datetime) -> str:
    if lease.released:
        return "released"
    return "held" if lease.expires_at > now else "expired"
