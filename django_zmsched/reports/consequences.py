"""Says what an operator's action on jobs is about to do, and afterwards what it has done."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from itertools import starmap
from operator import attrgetter
from uuid import UUID

from django.db.models import Count, Exists, Max, OuterRef, Q, QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import InboxItem, Job, Step
from ..models.jobs import UNFINISHED
from ..store import db
from ..store.jobs import cascade, cleanups, lifecycle, operations, wait_ends
from . import words, workflows

#: Running a job earlier than this before its time needs a confirmation.
_EARLY = timedelta(hours=1)
#: The columns that `lifecycle.may_have_run` reads, and those that say what a job waits for.
_OF_LAST_RUN = ("state", "reason", "crashes", "token", "timed_out_token")
_OF_WAITS = ("waits_for", "waits_json")


def _counted(text: str, count: int) -> str:
    return text % words.count(count) if count else ""


def _ids(jobs: QuerySet[Job]) -> Iterable[UUID]:
    return jobs.values_list("pk", flat=True)


def _that_may_have_run(jobs: QuerySet[Job]) -> Iterator[UUID]:
    begun = jobs.filter(Q(crashes__gte=lifecycle.MAY_HAVE_RUN) | Q(reason="crashed"))
    return (job.id for job in begun.only(*_OF_LAST_RUN) if lifecycle.may_have_run(job))


class Forecast:
    """What an action would do beyond the obvious, to the jobs that match any of `chosen`."""

    def __init__(self, action: str, chosen: Iterable[Q], due_at: datetime | None = None) -> None:
        self._action, self._now = action, db.now()
        #: The new date of a move, if it is one that has passed.
        self.past = due_at if due_at and due_at <= self._now else None
        self.running: set[UUID] = set()
        #: The chosen jobs that have steps, and those that are some workflow's child.
        self._workflows: set[UUID] = set()
        self._chosen_children: set[UUID] = set()
        self._waiting_parents: set[UUID] = set()
        self._may_have_run: set[UUID] = set()
        #: Counts the jobs by what their date is the end of: a `sleep`, a `timeout` or an ordinary
        #: `wait`. A wait that has no end is counted as `endless`.
        self._dates: Counter[str] = Counter()
        self._early, self._latest = 0, self._now
        for which in chosen:
            self._add(db.rows(Job).filter(which, operations.APPLIES[action]))
        descendants = [*cascade.descendants(self._workflows)] if action == "cancel" else []
        self.running.update(child.id for child in descendants if child.state == "running")
        self._descendants = {child.id for child in descendants}
        cancelled = [*self._workflows, *(child.id for child in descendants if child.checkpoints)]
        self._cleanups = cleanups.standing([*{*cancelled}]) if action == "cancel" else []

    def _add(self, jobs: QuerySet[Job]) -> None:
        if self._action in ("move", "cancel"):
            self.running.update(_ids(jobs.filter(state="running")))
        if self._action in ("move", "replay"):
            self._may_have_run.update(_that_may_have_run(jobs))
        if self._action in ("cancel", "replay"):
            self._workflows.update(_ids(jobs.filter(checkpoints__gt=0)))
            link = db.rows(InboxItem).filter(child_id=OuterRef("pk")).exclude(state="member")
            self._chosen_children.update(_ids(jobs.filter(Exists(link))))
        else:
            self._add_dates(jobs)
        if self._action == "cancel":
            awaited = jobs.exclude(awaited_at=None).values("pk")
            links = db.rows(InboxItem).filter(child_id__in=awaited, state="awaited")
            waiting = db.rows(Job).filter(pk__in=links.values("job_id"), state__in=UNFINISHED)
            self._waiting_parents.update(_ids(waiting))

    def _add_dates(self, jobs: QuerySet[Job]) -> None:
        is_suspended = Q(state="pending", waits_for__isnull=False)
        suspended = list(jobs.filter(is_suspended).only(*_OF_WAITS))
        ends: list[Step] = []
        for some in db.slices(suspended):
            ends += workflows.first_ends(some).values()
        self._dates["endless"] += len(suspended) - len(ends)
        self._dates["wait"] += jobs.count() - len(suspended)
        if self._action == "move":
            # One task of a handler may be in a sleep while another runs, or is being retried.
            unfinished = db.rows(Step).filter(job_id=OuterRef("pk"), finished_at=None)
            timed = unfinished.exclude(until=None)
            for job in jobs.filter(~is_suspended, Exists(timed)).only(*_OF_WAITS):
                if steps := [step for _call, step in wait_ends.present_waits(job) if step.until]:
                    ends.append(min(steps, key=attrgetter("until")))
        else:
            far = jobs.filter(state="pending", next_attempt_at__gt=self._now + _EARLY)
            early = far.aggregate(count=Count("state"), last=Max("next_attempt_at"))
            self._early += early["count"]
            self._latest = max(self._latest, early["last"] or self._now)
        self._dates.update("sleep" if end.kind == "sleep" else "timeout" for end in ends)

    @cached_property
    def _revived(self) -> set[UUID]:
        """Find the other jobs that a replay reaches, by doing it and rolling it back."""
        related, reached = self._workflows | self._chosen_children, set[UUID]()
        for some in db.slices(sorted(related) if self._action == "replay" else []):
            with db.rehearsal():
                reached.update(operations.replay(Q(pk__in=some)).relatives)
        return reached - related

    @property
    def effects(self) -> list[str]:
        """Return the sentences for a question: what else the action reaches, and the warnings."""
        children = ngettext(
            "%s unfinished child is cancelled with its parent.",
            "%s unfinished children are cancelled with their parents.",
            count := len(self._descendants - self._chosen_children),
        )
        revived = ngettext(
            "%s other job is replayed with its parent or child.",
            "%s other jobs are replayed with their parents or children.",
            len(self._revived),
        )
        running = ngettext(
            "%s job is running, and will be told to stop. A handler that ignores that runs on.",
            "%s jobs are running, and will be told to stop. A handler that ignores that runs on.",
            len(self.running),
        )
        counted = (children, count), (revived, len(self._revived)), (running, len(self.running))
        return [*filter(None, starmap(_counted, counted)), *self.warnings]

    @cached_property
    def warnings(self) -> list[str]:
        """Return the sentences that call for a question, and are still worth saying afterwards."""
        doubtful = set(self._may_have_run)
        for some in db.slices([*self._revived]):
            doubtful.update(_that_may_have_run(db.rows(Job).filter(pk__in=some)))
        begun = ngettext(
            "%s job has rerun=False and may have had its effect. A new run may repeat that.",
            "%s jobs have rerun=False and may have had their effects. A new run may repeat those.",
            len(doubtful),
        )
        parents = ngettext(
            "%s workflow waits for what is cancelled, and gets Failed.",
            "%s workflows wait for what is cancelled, and get Failed.",
            count := len(self._waiting_parents - self._workflows - self._descendants),
        )
        dates = self._of_hurrying() if self._action == "run" else self._of_moving()
        counted = _counted(begun, len(doubtful)), _counted(parents, count), self._of_cleanups()
        return [*filter(None, [*dates, *counted])]

    def _of_cleanups(self) -> str:
        kinds = Counter(f"{each.step.name} ({each.job_name})" for each in self._cleanups)
        names = [f"{kind} x {words.count(n)}" if n > 1 else kind for kind, n in kinds.items()]
        listed = ", ".join(names if len(names) <= workflows.FEW else [*names[: workflows.FEW], "…"])
        text = ngettext(
            "Cancelling enqueues %(count)s clean-up: %(names)s.",
            "Cancelling enqueues %(count)s clean-ups: %(names)s.",
            kinds.total(),
        )
        return text % {"count": words.count(kinds.total()), "names": listed} if kinds else ""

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
