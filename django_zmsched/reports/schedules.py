from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from django.db.models import Case, Max, QuerySet, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThan
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from .. import conf, payloads
from ..declare import registry
from ..declare.schedulespec import Definition
from ..exceptions import InvalidPayload
from ..models import Job, Lease, Run, Schedule
from ..store import db
from ..triggers import dialect
from ..triggers.timing import Timing
from . import crons, runs, words
from .replicas import Cluster

#: A due job or schedule that has waited longer than this is reported as late.
LATE = timedelta(minutes=1)
_LONG_AGO = datetime.fromtimestamp(0, UTC)
_NOT_RUN = ("missed", "still-running", "paused")


def upcoming(timing: Timing, first: datetime, count: int = 5) -> list[datetime]:
    """Return the schedule's next start times, including its jitter.

    An interval is counted from the previous run, so its jitter adds up from run to run.
    """
    instants = [first]
    drift = timing.offset if isinstance(timing.trigger, timedelta) else timedelta()
    while len(instants) < count:
        instants.append(timing.after(instants[-1] + drift))
    return [timing.local(instant + timing.offset) for instant in instants]


def rows() -> QuerySet[Schedule]:
    """Return all schedules, sorted by name. Only short payloads are fetched, as `short_payload`."""
    short = Case(When(LessThan(Length("payload_json"), 2000), then="payload_json"))
    return db.rows(Schedule).defer("payload_json").annotate(short_payload=short).order_by("name")


@dataclass
class Summary:
    row: Schedule
    cluster: Cluster

    @cached_property
    def _timing(self) -> Timing | None:
        row = self.row
        try:
            # Build the definition by hand: `row.definition` would query for the deferred payload.
            plain = Definition(row.cron, row.every, row.time_zone, jitter=row.jitter)
            return plain.timing(row.name)
        except (ValueError, OverflowError):
            return None

    @cached_property
    def _misfit(self) -> str:
        """Describe the problem if a stored schedule's job is missing or rejects the payload.

        Returns "" if there is no such problem.
        """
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
        # Check this process's code too, since no replica may be running to list the schedule.
        declared = row.name in self.cluster.declared or row.name in registry.project().schedules
        if not row.stored and not declared:
            return "inert"
        if row.paused:
            return "paused"
        # Do not use `fire_at` alone: "run now" moves it earlier, which must not count as overdue.
        due_at = min([row.next_at + self._timing.offset, *row.owed_instants])
        due_at = max(due_at, row.fire_at or due_at)
        return "overdue" if self.cluster.now - due_at > LATE else "active"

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
        text = self._misfit or explanations.get(self.state, "")
        if not text and self.row.every and self.row.next_at <= self.cluster.now:
            text = "" if self._last_end else _("Its next run waits for the one in progress.")
        if owed := len(self.row.owed or ()):
            left = ngettext(
                "%s instant from before a pause or a change has yet to be caught up.",
                "%s instants from before a pause or a change have yet to be caught up.",
                owed,
            )
            text = f"{text} {left % words.count(owed)}".strip()
        return text

    @property
    def request(self) -> str:
        """Describe the schedule's pending "run now" request, or return "" if there is none."""
        if not (self.row.run_requested and self.runnable):
            return ""
        age = words.span(self.cluster.now - (self.row.run_requested_at or self.cluster.now))
        waiting = _("A request to run it has waited %s.") % age
        return f"{waiting} {self.obstacle or _('A replica is about to take it.')}"

    @property
    def obstacle(self) -> str:
        """Say what would keep a request to run the schedule from starting now, or return ""."""
        row, now = self.row, self.cluster.now
        firing = [
            each.name
            for each in self.cluster.working
            if "schedules" in each.serves and (row.stored or row.name in each.serves["schedules"])
        ]
        if not firing:
            return _("No live replica runs this schedule, so the request waits for one.")
        if self._last_end is None:
            return _("Its last run has not ended. Unless it ends first, the request is skipped.")
        pause = conf.settings().resume_after
        lost = db.rows(Run).filter(name=row.name, outcome="lost", replica__in=firing)
        ends = dict(lost.values_list("replica").annotate(Max("finished_at")))
        if ends.keys() != set(firing) or None in ends.values():
            return ""
        if pause is None:
            return _("Each replica has lost its lease, and leaves it alone until it is restarted.")
        if (until := min(ends.values()) + timedelta(seconds=pause)) > now:
            text = _("Each replica has lost its lease, and waits out RESUME_AFTER until %s.")
            return text % words.stamp(until)
        return ""

    def answer_to_request(self) -> str:
        if obstacle := self.obstacle:
            return _("A run of %s is requested.") % self.row + " " + obstacle
        return _("A replica will run %s now.") % self.row

    @cached_property
    def _last_end(self) -> datetime | None:
        """Return when the last run or job ended: None if still going, 1970 if there was none."""
        row = self.row
        model, id = (Job, row.last_job_id) if row.job_name else (Run, row.last_run_id)
        last: QuerySet[Any] = db.rows(model).filter(pk__in=[id] if id else [])
        return next(iter(last.values_list("finished_at", flat=True)), _LONG_AGO)

    @property
    def trigger(self) -> str:
        return _("every %s") % words.span(self.row.every) if self.row.every else self.row.cron

    @property
    def description(self) -> str:
        return crons.describe(self.row.cron) if self._timing and not self.row.every else ""

    @property
    def cautions(self) -> list[str]:
        """List warnings about uneven cron steps, such as `*/7`, which restarts every hour."""
        is_cron = self._timing and not self.row.every
        return list(dialect.parse(self.row.cron).uneven_steps()) if is_cron else []

    @cached_property
    def _cursor(self) -> datetime:
        """Return the schedule's next instant.

        For an interval schedule, `row.next_at` may not yet allow for how long the last run took, so
        the interval is counted from that run's end.
        """
        row = self.row
        ran = [run for run in self.runs if run.outcome not in _NOT_RUN] if row.every else []
        if not row.every or (ran and (ran[0].manual or ran[0].outcome == "lost")):
            return row.next_at
        return max(row.next_at, (self._last_end or self.cluster.now) + row.every)

    @property
    def next_at(self) -> datetime | None:
        return self._cursor if self.state in ("active", "overdue") else None

    @property
    def starts_at(self) -> datetime | None:
        return self.next_at + self._timing.offset if self.next_at and self._timing else None

    @property
    def upcoming(self) -> list[datetime]:
        return self.if_running if self.next_at else []

    @property
    def if_running(self) -> list[datetime]:
        return upcoming(self._timing, self._cursor) if self._timing else []

    @cached_property
    def runs(self) -> list[Run]:
        return list(runs.history().filter(name=self.row.name).order_by("-scheduled_for")[:15])


def lease_state(lease: Lease, now: datetime) -> str:
    if lease.released:
        return "released"
    return "held" if lease.expires_at > now else "expired"
