"""Finds cycles of jobs that wait for each other.

A parent waits for its children, and a job under an ordered limit waits for the one ahead of it. A
change that may create a cycle adds an `InboxItem` in the state `check`. The search runs after that
commits, so if two waits begin at once, the later search sees both.
"""

from collections import deque
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Q, QuerySet

from ...declare import limits
from ...models import InboxItem, Job
from ...models.jobs import CLAIMABLE
from ...models.schema import Stamp
from .. import db, lines
from ..jobs import changes, lifecycle, sweeps
from ..limits.catalog import Catalog
from . import inbox

_CHECKS_AT_A_TIME = 100
_MOST_NAMED = 10
#: How long a check is put off, if its job is locked or is unknown to this replica.
_POSTPONED = timedelta(seconds=5)
#: Ends a locked job, given the time and a description of its deadlock.
End = Callable[[Job, datetime, str], object]


def _pending() -> QuerySet[Job]:
    columns = ("name", "stage", "token", "waits_for", "waits_json", "limit_key", "expires_at")
    return db.rows(Job).filter(state="pending").only(*columns, "debounce_key")


class _Graph:
    def __init__(self, first: Job, ordered: Collection[str]) -> None:
        self._ordered = ordered
        self._heads: dict[str, list[Job]] = {}
        #: A job can go on when two things are true. The workflow ahead of it under an ordered limit
        #: (`_ahead`) has ended. And in at least one `ctx.call` or `ctx.gather` that it waits in
        #: (`_calls`), all the children have ended.
        self._ahead: dict[Job, list[Job]] = {}
        self._calls: dict[Job, list[list[Job]]] = {}
        unread = [first]
        while unread:
            if (job := unread.pop()) not in self._ahead:
                self._ahead[job], self._calls[job] = self._ahead_of(job), _children_of(job)
                unread += self._blockers(job)

    def _ahead_of(self, job: Job) -> list[Job]:
        key = job.limit_key
        leaves_anyway = job.stage in CLAIMABLE or job.expires_at
        if not key or limits.name_of(key) not in self._ordered or leaves_anyway:
            return []
        if key not in self._heads:
            head = _pending().filter(pk=lines.first_in_order(key))
            self._heads[key] = list(head.exclude(waits_for=None))
        ahead = [each for each in self._heads[key] if each != job]
        if job.debounce_key and not limits.is_internal(key):
            for earlier in lines.earlier_calls([str(job.id)]).values():
                ahead += _pending().filter(pk__in=earlier)
        return ahead

    def _blockers(self, job: Job) -> list[Job]:
        return [*self._ahead[job], *(child for call in self._calls[job] for child in call)]

    def _stuck(self) -> set[Job]:
        """Return the jobs that can never go on, by repeatedly removing those that can."""
        stuck = set(self._ahead)

        def is_held(job: Job) -> bool:
            calls = self._calls[job]
            in_every_call = calls and not any(map(stuck.isdisjoint, calls))
            return bool(in_every_call) or not stuck.isdisjoint(self._ahead[job])

        while free := [job for job in stuck if not is_held(job)]:
            stuck.difference_update(free)
        return stuck

    def cycle(self, first: Job) -> list[Job]:
        """Return the shortest chain of waits from `first` back to itself, or [] if it can go on."""
        unseen, ways = self._stuck(), deque([[first]])
        while ways and first in unseen:
            way = ways.popleft()
            for job in self._blockers(way[-1]):
                if job == first:
                    return way
                if job in unseen:
                    unseen.remove(job)
                    ways.append([*way, job])
        return []

    def describe(self, cycle: list[Job]) -> str:
        parts = [
            f"stands behind {other} under {_order_of(job, other)}"
            if other in self._ahead[job]
            else f"waits for {other}"
            for job, other in zip(cycle[:_MOST_NAMED], [*cycle[1:], cycle[0]], strict=False)
        ]
        rest = f", and so on through {len(cycle) - len(parts)} more" * (len(cycle) > len(parts))
        return f"its wait could never end: {cycle[0]} {', which '.join(parts)}{rest}"


def _order_of(job: Job, ahead: Job) -> str:
    name = limits.name_of(job.limit_key or "")
    if limits.is_internal(name) or job.limit_key != ahead.limit_key:
        return "its debounce key"
    return f"the ordered limit {name!r}"


def _children_of(job: Job) -> list[list[Job]]:
    """Return one list for each `ctx.call` or `ctx.gather` that the job is waiting in.

    Each list has the children that may be stuck, because they wait too or are under a limit. There
    are no lists if the job also waits for a time or an event, since that could wake it.
    """
    calls = lifecycle.awaited(job)
    if not all(call.is_for_children for call in calls):
        return []
    may_wait = _pending().filter(Q(waits_for__isnull=False) | Q(limit_key__isnull=False))
    found = []
    for call in calls:
        ids = [*filter(None, inbox.links_of(job.id, call).values_list("child_id", flat=True))]
        found.append([child for some in db.slices(ids) for child in may_wait.filter(pk__in=some)])
    return found


def resolve(now: datetime, catalog: Catalog, end: End) -> int:
    """Run the deadlock checks that are due, and call `end` on each job that is deadlocked.

    Returns the number of checks that it read, including any that it put off.
    """
    due = lines.noticed(now).filter(db.still("check")).order_by("notice_at")
    job_of = dict(due.values_list("pk", "job_id")[:_CHECKS_AT_A_TIME])
    ordered = {name for name, limit in catalog.by_name.items() if limit.ordered}
    postponed: set[UUID] = set()
    for job in _pending().filter(pk__in={*job_of.values()}).exclude(waits_for=None):
        if job.name not in catalog.limits_of or not _end_if_deadlocked(job, ordered, end):
            postponed.add(job.id)
    if job_of:
        checks = db.rows(InboxItem).filter(pk__in=job_of)
        db.retried(checks.exclude(job_id__in=postponed).delete)()
        db.retried(checks.update)(notice_at=now + _POSTPONED, stamp=Stamp())
    return len(job_of)


def _end_if_deadlocked(job: Job, ordered: Collection[str], end: End) -> bool:
    """End the job if it waits for itself. Returns False if it has to be looked at again."""
    graph = _Graph(job, ordered)
    if not (cycle := graph.cycle(job)):
        return True
    unchanged = changes.jobs().filter(pk=job.pk, token=job.token)
    why = graph.describe(cycle)
    return bool(sweeps.sweep(unchanged, "ended as deadlocked", lambda job, now: end(job, now, why)))
