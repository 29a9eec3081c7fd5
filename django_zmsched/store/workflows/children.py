"""Starts a workflow's child jobs, and reports their outcomes to it.

A child job has `awaited_at` set, which lets housekeeping find finished children through an index
and report them. So the code that ends a job does not have to look for its parents.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple
from uuid import UUID

from django.db.models import Max, QuerySet

from ...declare.prepared import Prepared
from ...exceptions import GiveUp
from ...models import InboxItem, Job
from ...models.jobs import FAILED
from .. import db, engines, faults, lines
from ..jobs import awaiting, damage, inserts
from ..records import Call, Claim
from . import sizes

MOST = 100_000


class Ending(NamedTuple):
    state: str
    value_json: str | None
    error_type: str | None
    error_text: str | None
    child_id: UUID

    @property
    def size(self) -> int:
        """The bytes of the child's result, which is stored in ASCII, and of its error message."""
        return len(self.value_json or "") + len((self.error_text or "").encode())


def of(job_id: UUID | str) -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(job_id=job_id, child_id__isnull=False)


def start(claim: Claim, call: Call, jobs: Iterable[Prepared], now: datetime) -> None:
    """Enqueue the children of a `ctx.call` or `ctx.gather`, in its checkpoint's transaction."""
    if claim.is_encrypted:  # Their arguments and results are part of the workflow's data.
        jobs = (replace(each, encrypted=True) for each in jobs)
    for placed in inserts.insert_awaited(jobs, own_id := UUID(claim.id).hex, now):
        if any(each.id == own_id for each in placed):
            raise GiveUp(f"{call.name}: a child has this job's own key, and so is this job")
        awaiting.mark_existing([each.id for each in placed if not each.created], now)
        children = [(each.id, each.created or each.taken_over) for each in placed]
        awaiting.link(claim.id, call, children)


def revived(job_id: UUID | str, call: Call, *, lock: bool = False) -> list[UUID]:
    """Return the children that this step was told had failed, but whose state has changed since."""
    links = of(job_id).filter(name=call.name, use=call.use, state__in=FAILED)
    reported = dict(links.values_list("child_id", "state"))
    jobs = db.rows(Job).select_for_update().order_by("pk") if lock else db.rows(Job)
    return [
        id
        for some in db.slices(sorted(filter(None, reported)))
        for id, state in jobs.filter(pk__in=some).values_list("pk", "state")
        if state != reported[id]
    ]


def await_again(job_id: str, call: Call, failed: Collection[Ending], now: datetime) -> bool:
    """Wait again for failed children that were replayed. Returns whether `failed` is out of date.

    The children stay locked, so that no replay can slip in while the parent records their failure.
    """
    links = of(job_id).filter(name=call.name, use=call.use)
    awaiting.mark_existing(ids := revived(job_id, call, lock=True), now)
    for some in db.slices(ids):
        links.filter(child_id__in=some).update(**awaiting.AGAIN)
    standing = links.exclude(state="done").values_list("child_id", "state")
    return set(standing) != {(each.child_id, each.state) for each in failed}


def last_end(ids: Sequence[UUID]) -> datetime | None:
    jobs = db.rows(Job)
    ends = (jobs.filter(pk__in=some).aggregate(at=Max("finished_at")) for some in db.slices(ids))
    return max(filter(None, (each["at"] for each in ends)), default=None)


def endings(claim: Claim, room: int) -> dict[tuple[str, int], list[Ending]]:
    """Return the outcomes so far of the job's children, grouped by the step that started them.

    Raises `TooLarge` if their results and error messages exceed `room` bytes.
    """
    found = defaultdict(list)
    columns, large = ["name", "use", *Ending._fields], ["value_json", "error_text"]
    for name, use, *ending in sizes.load(InboxItem, claim.id, columns, large, room, "child_id"):
        found[name, use].append(Ending._make(ending))
    return found


def deliver(now: datetime) -> int:
    """Report some finished children to their parents or batches. Returns how many children."""
    with faults.suppress_unless_outage():
        return engines.current().deliver(now)
    deliver_among = partial(engines.PORTABLE.deliver_among, now=now)
    return damage.sift(lines.ended_and_awaited(now), "reported to its parent", deliver_among)
