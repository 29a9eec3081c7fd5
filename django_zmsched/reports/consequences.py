"""Says what an operator's action on jobs is about to do, and afterwards what it has done."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Count, Max, Q, QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import InboxItem, Job
from ..models.jobs import UNFINISHED
from ..store import db
from ..store.jobs import cascade, lifecycle, operations
from . import words, workflows

#: Running a job earlier than this before its time needs a confirmation.
_EARLY = timedelta(hours=1)


def _counted(text: str, count: int) -> str:
    return text % words.count(count) if count else ""


class Forecast:
    """What an action would do beyond the obvious, to the jobs that match any of `chosen`."""

    def __init__(self, action: str, chosen: Iterable[Q], due_at: datetime | None = None) -> None:
        self._action, self._now = action, db.now()
        #: The new date of a move, if it is one that has passed.
        self.past = due_at if due_at and due_at <= self._now else None
        self.running: set[UUID] = set()
        self._workflows: set[UUID] = set()
        self._children: set[UUID] = set()
        self._parents: set[UUID] = set()
        self._may_have_run: set[UUID] = set()
        #: Counts the jobs by what their date is the end of: a `sleep`, a `timeout` or an ordinary
        #: `wait`. A wait that has no end is counted as `endless`.
        self._dates: Counter[str] = Counter()
        self._early, self._latest = 0, self._now
        for which in chosen:
            self._add(db.rows(Job).filter(which, operations.APPLIES[action]))
        self._add_descendants()

    def _add(self, jobs: QuerySet[Job]) -> None:
        if self._action in ("move", "cancel"):
            self.running.update(jobs.filter(state="running").values_list("pk", flat=True))
        if self._action in ("move", "replay"):
            begun = jobs.filter(Q(crashes__gte=lifecycle.MAY_HAVE_RUN) | Q(reason="crashed"))
            self._note_begun(begun.only(*lifecycle.STANDING).iterator())
        if self._action in ("cancel", "replay"):
            self._workflows.update(jobs.filter(checkpoints__gt=0).values_list("pk", flat=True))
        else:
            self._add_dates(jobs)
        if self._action == "cancel":
            awaited = jobs.exclude(awaited_at=None).values("pk")
            links = db.rows(InboxItem).filter(child_id__in=awaited, state="awaited")
            waiting = db.rows(Job).filter(pk__in=links.values("job_id"), state__in=UNFINISHED)
            self._parents.update(waiting.values_list("pk", flat=True))

    def _note_begun(self, jobs: Iterable[Job]) -> None:
        self._may_have_run.update(job.id for job in jobs if lifecycle.may_have_run(job))

    def _add_dates(self, jobs: QuerySet[Job]) -> None:
        waiting = list(
            jobs.filter(state="pending").exclude(waits_for=None).only(*lifecycle.STANDING)
        )
        self._dates["wait"] += jobs.count() - len(waiting)
        for some in db.slices(waiting):
            ends = workflows.first_ends(some)
            self._dates.update(
                "sleep" if end.kind == "sleep" else "timeout" for end in ends.values()
            )
            self._dates["endless"] += len(some) - len(ends)
        if self._action == "run":
            far = jobs.filter(state="pending", next_attempt_at__gt=self._now + _EARLY)
            early = far.aggregate(count=Count("state"), last=Max("next_attempt_at"))
            self._early += early["count"]
            self._latest = max(self._latest, early["last"] or self._now)

    def _add_descendants(self) -> None:
        if self._action == "replay":
            self._note_begun(cascade.descendants(self._workflows, ["dead", "cancelled"]))
            return
        for child in cascade.descendants(self._workflows, [*UNFINISHED, "dead"]):
            if not child.finished:
                self._children.add(child.id)
            if child.state == "running":
                self.running.add(child.id)

    @property
    def warnings(self) -> list[str]:
        """Return the sentences for a question that is asked before the action."""
        children = ngettext(
            "%s unfinished child is cancelled with its parent.",
            "%s unfinished children are cancelled with their parents.",
            count := len(self._children),
        )
        running = ngettext(
            "%s job is running, and will be told to stop. A handler that ignores that runs on.",
            "%s jobs are running, and will be told to stop. A handler that ignores that runs on.",
            len(self.running),
        )
        counted = _counted(children, count), _counted(running, len(self.running))
        return [*filter(None, counted), *self.cautions]

    @property
    def cautions(self) -> list[str]:
        """Return those of the sentences that are still worth saying after the action."""
        begun = ngettext(
            "%s job has rerun=False and may have had its effect. A new run may repeat that.",
            "%s jobs have rerun=False and may have had their effects. A new run may repeat those.",
            len(self._may_have_run),
        )
        parents = ngettext(
            "%s workflow waits for what is cancelled, and gets Failed.",
            "%s workflows wait for what is cancelled, and get Failed.",
            count := len(self._parents - self._workflows - self._children),
        )
        dates = self._of_hurrying() if self._action == "run" else self._of_moving()
        found = *dates, _counted(begun, len(self._may_have_run)), _counted(parents, count)
        return [*filter(None, found)]

    def _of_hurrying(self) -> Iterator[str]:
        count = self._dates.total() - self._dates["wait"]
        text = ngettext("This ends %s workflow's sleep.", "This ends %s workflows' sleeps.", count)
        yield _counted(text, count)
        if self._early:
            facts = {"count": words.count(self._early), "by": words.span(self._latest - self._now)}
            text = ngettext(
                "This runs %(count)s job early, by up to %(by)s.",
                "This runs %(count)s of them early, by up to %(by)s.",
                self._early,
            )
            yield text % facts

    def _of_moving(self) -> Iterator[str]:
        dates, when = self._dates, _("at once") if self.past else _("at the new date")
        texts = {
            "wait": ngettext("%(n)s job runs %(when)s.", "%(n)s jobs run %(when)s.", dates["wait"]),
            "sleep": ngettext(
                "%(n)s sleep ends %(when)s.", "%(n)s sleeps end %(when)s.", dates["sleep"]
            ),
            "timeout": ngettext(
                "%(n)s wait for an event times out %(when)s, unless its event has come.",
                "%(n)s waits for events time out %(when)s, unless their events have come.",
                dates["timeout"],
            ),
            "endless": ngettext(
                "%(n)s wait has no timeout, and gets none. Its workflow goes on waiting.",
                "%(n)s waits have no timeout, and get none. Their workflows go on waiting.",
                dates["endless"],
            ),
        }
        if self.past:
            yield _("That date was %s.") % words.relative(self.past, self._now)
        for kind, text in texts.items():
            if dates[kind] and (self.past or kind != "wait"):
                yield text % {"n": words.count(dates[kind]), "when": when}


@dataclass
class Account:
    """Adds up what an action has done, batch by batch."""

    changed: int = 0
    relatives: int = 0
    running: int = 0
    expiring: set[Job] = field(default_factory=set)

    def add(self, batch: operations.Changed) -> int:
        self.changed += len(batch)
        self.relatives += len(batch.relatives)
        self.running += [*batch.asked.values(), *batch.relatives.values()].count("running")
        self.expiring |= batch.expiring
        return len(batch)

    @property
    def details(self) -> list[str]:
        """Return the sentences that follow the number of jobs changed."""
        relatives = ngettext(
            "That includes %s job that went with its parent or child.",
            "That includes %s jobs that went with their parents or children.",
            self.relatives,
        )
        running = ngettext(
            "%s was running, and is told to stop.",
            "%s were running, and are told to stop.",
            self.running,
        )
        return [
            *filter(None, [_counted(relatives, self.relatives), _counted(running, self.running)])
        ]

    @property
    def left_unmoved(self) -> str:
        if not self.expiring:
            return ""
        text = ngettext(
            "%(count)s job was left, because it expires before that date: %(job)s.",
            "%(count)s jobs were left, because they expire before that date; one is %(job)s.",
            len(self.expiring),
        )
        return text % {
            "count": words.count(len(self.expiring)),
            "job": min(map(str, self.expiring)),
        }
