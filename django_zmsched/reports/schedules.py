from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Self

from django.db.models import Case, QuerySet, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThan
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from .. import encryption, payloads
from ..declare import registry
from ..declare.definition import Definition
from ..exceptions import InvalidPayload
from ..models import Schedule
from ..store import db
from ..store.jobs.lifecycle import NEVER
from ..store.schedules import predecessors
from ..store.schedules.predecessors import Predecessor
from ..triggers import dialect
from ..triggers.bounds import END
from ..triggers.cron import Cron
from ..triggers.recurrence import Recurrence
from ..triggers.timing import Timing
from . import causes, crons, recurrences, runs, words
from .replicas import Cluster
from .rests import Rest, Rests

#: A due job or schedule that has waited longer than this is reported as late.
LATE = timedelta(minutes=1)


def upcoming(timing: Timing, first: datetime, count: int = 5) -> list[datetime]:
    """Return the schedule's next start times, including its jitter.

    An interval is counted from the previous run, so its jitter adds up from run to run.
    """
    instants: list[datetime] = []
    drift = timing.offset if isinstance(timing.trigger, timedelta) else timedelta()
    while first < END and len(instants) < count:
        instants.append(timing.local(first + timing.offset))
        first = timing.after(first + drift)
    return instants


def describe(timing: Timing | None) -> str:
    """Return a rule or a cron expression in words, or "" if there are none for it."""
    trigger = timing and timing.trigger
    if isinstance(trigger, Recurrence):
        return recurrences.describe(trigger)
    return crons.describe(trigger.expression) if isinstance(trigger, Cron) else ""


def cautions(timing: Timing | None) -> list[str]:
    """List warnings about what may surprise, such as `*/7`, which restarts every hour."""
    trigger = timing and timing.trigger
    if isinstance(trigger, Recurrence):
        return [*recurrences.cautions(trigger)]
    return [*dialect.parse(trigger.expression).uneven_steps()] if isinstance(trigger, Cron) else []


def rows() -> QuerySet[Schedule]:
    """Return all schedules, sorted by name. Only short payloads are fetched, as `short_payload`."""
    short = Case(When(LessThan(Length("payload_json"), 2000), then="payload_json"))
    return db.rows(Schedule).defer("payload_json").annotate(short_payload=short).order_by("name")


@dataclass
class Summary:
    row: Schedule
    cluster: Cluster

    @classmethod
    def of_each(cls, found: Iterable[Schedule], cluster: Cluster) -> list[Self]:
        """Summarise many schedules, with a few queries for all and not for each."""
        summaries, rests = [cls(row, cluster) for row in found], Rests(cluster)
        lasts = predecessors.of_each([each.row for each in summaries])
        for each in summaries:
            each._rests, each._predecessor = rests, lasts[each.row.id]
        return summaries

    @cached_property
    def _rests(self) -> Rests:
        return Rests(self.cluster)

    @cached_property
    def _predecessor(self) -> Predecessor:
        return predecessors.of_each([self.row])[self.row.id]

    @property
    def _last(self) -> Predecessor:
        return self._predecessor.that_counts(self.row, registry.project().jobs)

    @cached_property
    def rest(self) -> Rest | None:
        return self._rests.of(self.row)

    @property
    def blocker(self) -> runs.Link | None:
        """Return the unfinished run or job that the schedule's instants must not overlap."""
        busy, cause = self._last.busy, self._last.as_cause
        if busy and busy.until is None and cause and cause.id:
            return runs.Link(cause.kind, cause.id)
        return None

    @cached_property
    def _definition(self) -> Definition:
        # Leave out the payload: it is deferred, so `row.definition` would query for it.
        names = (each.name for each in fields(Definition) if each.name != "payload_json")
        return Definition(**{name: getattr(self.row, name) for name in names})

    @cached_property
    def _timing(self) -> Timing | None:
        try:
            return self._definition.timing(self.row.name)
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
                spec.handler.check(payloads.decode(encryption.decrypt(payload)))
        except encryption.MissingKey:
            return ""  # Its jobs wait for a replica that has the key.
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
        if row.ended:
            return "ended"
        if row.paused:
            return "paused"
        if self.rest:
            return "resting"
        # Do not use `fire_at` alone: "run now" moves it earlier, which must not count as overdue.
        due_at = min([row.next_at + self._timing.offset, *row.owed_instants])
        due_at = max(due_at, row.fire_at or due_at)
        return "overdue" if self.cluster.now - due_at > LATE else "active"

    @property
    def runnable(self) -> bool:
        return self.state not in ("broken", "disabled", "inert")

    @property
    def unattended(self) -> bool:
        """Whether it would fire, but for the lack of a replica."""
        return self.state in ("active", "overdue") and not self._rests.firing(self.row)

    @property
    def explanation(self) -> str:
        """Say what keeps the schedule from firing, or return "" if nothing does."""
        sentences = [self._misfit or self._about_state(), self._about_blocker()]
        if owed := len(self.row.owed or ()):
            left = ngettext(
                "%s instant from before a pause, a change or an outage has yet to be caught up.",
                "%s instants from before a pause, a change or an outage have yet to be caught up.",
                owed,
            )
            if self._timing and self._timing.waits and self.blocker:
                left = ngettext(
                    "%s instant waits for its turn.", "%s instants wait, and run in order.", owed
                )
            sentences.append(left % words.count(owed))
        return " ".join(filter(None, sentences))

    def _about_state(self) -> str:
        if self.state == "resting" and self.rest:
            return f"{causes.loss(self.rest.run)} {self.rest}".strip()
        if self.unattended:
            return _("No replica is running this schedule, so it does not fire.")
        overdue = _("It is due, but has not fired. Is its lease held, or a replica in trouble?")
        texts: dict[str, str] = {
            "broken": _("Its definition cannot be used, so it does not fire. %s") % self.row.error,
            "disabled": _("The code declares it with enabled=False."),
            "inert": _("It is gone from the code. Its history and its pause are kept."),
            "ended": _("It has no instant left."),
            "paused": _("Instants are passed over until it is resumed."),
            "overdue": "" if self.blocker else overdue,
        }
        return texts.get(self.state, "")

    def _about_blocker(self) -> str:
        if self.blocker is None or self.row.ended:
            return ""
        if self.row.every:
            return _("Its next run waits for the one in progress.")
        if self.blocker.model == "job":
            return _("Its last job has not finished. No instant runs until it has.")
        return _("Its last run has not ended. No instant runs until it has.")

    @property
    def tone(self) -> str:
        """Return the word whose colour the explanation takes. Nothing that it says is green."""
        if self.state != "active":
            return self.state
        return "warning" if self.unattended else "running"

    @property
    def link(self) -> runs.Link | None:
        """Return the run or job that the explanation is about."""
        if self.state == "resting" and self.rest:
            return runs.Link("run", self.rest.run.id)
        return self.blocker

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
        if not self._rests.firing(self.row):
            return _("No live replica runs this schedule, so the request waits for one.")
        if self.blocker:
            return _("Its last run has not ended. Unless it ends first, the request is skipped.")
        return str(self.rest or "")

    def answer_to_request(self) -> str:
        if obstacle := self.obstacle:
            return _("A run of %s is requested.") % self.row + " " + obstacle
        return _("A replica will run %s now.") % self.row

    @property
    def trigger(self) -> str:
        row = self.row
        return _("every %s") % words.exact(row.every) if row.every else row.cron or row.rrule or ""

    @property
    def description(self) -> str:
        return describe(self._timing)

    @property
    def cautions(self) -> list[str]:
        return cautions(self._timing)

    @property
    def bounds(self) -> list[datetime | None]:
        """Return `starts_at` and `ends_at`, in the schedule's zone."""
        timing, both = self._timing, (self.row.starts_at, self.row.ends_at)
        return [timing.local(each) if each and timing else each for each in both]

    @property
    def overlap(self) -> str:
        if self.row.overlap:
            return str(self.row.overlap)
        allows = predecessors.overlaps(self.row, registry.project().jobs)
        return "allow" if allows else self._definition.overlap_in_force

    @cached_property
    def _cursor(self) -> datetime:
        """Return the schedule's next instant.

        For an interval schedule, `row.next_at` may not yet allow for how long the last run took, so
        the interval is counted from that run's end.
        """
        row, busy = self.row, self._last.busy
        if not row.every or not busy or busy.manual:
            return row.next_at
        following = max(row.next_at, (busy.until or self.cluster.now) + row.every)
        return self._timing.bounded(following) if self._timing else following

    @property
    def _rest_ends(self) -> datetime | None:
        until = self.rest.until if self.rest and self.state == "resting" else None
        return None if until == NEVER else until

    @cached_property
    def next_at(self) -> datetime | None:
        """Return the next instant that will run, or None if that is not known."""
        if self._rest_ends and self._timing:
            plan = self._timing.plan(self._cursor, self._rest_ends, None)
            following = plan.fire or plan.next_at
        else:
            following = self._cursor if self.state in ("active", "overdue") else END
        return following if following < END else None

    @property
    def starts_at(self) -> datetime | None:
        if not (self.next_at and self._timing):
            return None
        return max(filter(None, [self.next_at + self._timing.offset, self._rest_ends]))

    @property
    def upcoming(self) -> list[datetime]:
        if not (self.next_at and self.starts_at and self._timing):
            return []
        # An interval counts on from its real start, which a rest may have put off.
        first = self.starts_at - self._timing.offset if self.row.every else self.next_at
        return upcoming(self._timing, first)

    @property
    def if_running(self) -> list[datetime]:
        return upcoming(self._timing, self._cursor) if self._timing else []

    @cached_property
    def runs(self) -> list[Any]:
        return list(runs.history().filter(name=self.row.name).order_by("-scheduled_for")[:15])
