"""Starts a job's children, and brings their ends to its inbox.

A child is marked as awaited, and an index has those that are marked and finished. So nothing that
ends a job needs to know of parents.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db.models import Max, Min, OuterRef, QuerySet, Subquery

from ...declare.prepared import Prepared
from ...declare.results import PENDING
from ...exceptions import GiveUp
from ...models import InboxItem, Job
from .. import db, faults, wakeups
from ..jobs import damage, inserts
from ..records import Call, Claim
from ..vendors import postgres_workflows

MOST = 100_000
_AT_A_TIME = 5000
#: Of a child's column, the column of the inbox that it is copied to.
_COPIED = {"result_json": "value_json"} | {
    each: each for each in ("state", "error_type", "error_text")
}


class Ending(NamedTuple):
    state: str
    value_json: str | None
    error_type: str | None
    error_text: str | None
    child_id: UUID


def of(job_id: UUID | str) -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(job_id=job_id, child_id__isnull=False)


def start(claim: Claim, call: Call, jobs: Sequence[Prepared], now: datetime) -> None:
    """In the transaction of the call's checkpoint."""
    for placed in inserts.insert_awaited(jobs, own_id := UUID(claim.id).hex, now):
        if any(each.id == own_id for each in placed):
            raise GiveUp(f"{call.name}: a child has this job's own key, and so is this job")
        _await_existing([each.id for each in placed if not each.created], now)
        children = [(each.id, each.created or each.taken_over) for each in placed]
        if db.vendor().has_own_job_statements:
            postgres_workflows.link(db.connection(), claim.id, call.name, call.use, children)
        else:
            shared = {"job_id": claim.id, "name": call.name, "use": call.use, "state": "awaited"}
            db.rows(InboxItem).bulk_create(
                InboxItem(child_id=id, owned=owned, **shared) for id, owned in children
            )


def _await_existing(ids: Sequence[UUID | str], now: datetime) -> None:
    """The children's locks keep `deliver` away until their links have committed."""
    for some in db.slices(ids):
        children = db.rows(Job).filter(pk__in=some)
        list(children.select_for_update().order_by("pk").values_list("pk"))
        children.filter(awaited_at=None).update(awaited_at=now)
        wakeups.announce()


def revived(job_id: UUID | str, call: Call, *, lock: bool = False) -> list[UUID]:
    """Return the children that the call has as failed, and that no longer stand so."""
    links = of(job_id).filter(name=call.name, use=call.use, state__in=["dead", "cancelled"])
    reported = dict(links.values_list("child_id", "state"))
    jobs = db.rows(Job).select_for_update().order_by("pk") if lock else db.rows(Job)
    return [
        id
        for some in db.slices(sorted(filter(None, reported)))
        for id, state in jobs.filter(pk__in=some).values_list("pk", "state")
        if state != reported[id]
    ]


def await_again(job_id: str, call: Call, failed: Collection[Ending], now: datetime) -> bool:
    """Wait again for those that have been revived. Returns whether any of `failed` is outdated.

    The children stay locked, so that a replay comes either before the call ends, or after.
    """
    links = of(job_id).filter(name=call.name, use=call.use)
    _await_existing(ids := revived(job_id, call, lock=True), now)
    for some in db.slices(ids):
        links.filter(child_id__in=some).update(state="awaited")
    standing = links.exclude(state="done").values_list("child_id", "state")
    return set(standing) != {(each.child_id, each.state) for each in failed}


def last_end(ids: Sequence[UUID]) -> datetime | None:
    jobs = db.rows(Job)
    ends = (jobs.filter(pk__in=some).aggregate(at=Max("finished_at")) for some in db.slices(ids))
    return max(filter(None, (each["at"] for each in ends)), default=None)


def endings(claim: Claim) -> dict[tuple[str, int], list[Ending]]:
    """By the name and use of their call."""
    found = defaultdict(list)
    for name, use, *ending in (
        of(claim.id).order_by("id").values_list("name", "use", *Ending._fields)
    ):
        found[name, use].append(Ending._make(ending))
    return found


def deliver(now: datetime) -> int:
    """Tell the parents of a batch of children that have ended. Returns how many those were."""
    if db.vendor().has_own_job_statements:
        # If it meets a bad row, the way below finds out which.
        with faults.suppress_unless_outage(), db.write():
            return postgres_workflows.deliver(db.connection(), now, _AT_A_TIME)

    @db.transactional
    def deliver_all(ended: QuerySet[Job]) -> int:
        ids = list(db.lock_available(ended).values_list("pk", flat=True)[: db.BATCH])
        links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
        one_of_each = [pk for _, pk in links.values_list("job_id").annotate(Min("pk"))]
        child = db.rows(Job).filter(pk=OuterRef("child_id"))
        links.update(**{to: Subquery(child.values(its)) for its, to in _COPIED.items()})
        for some in db.slices(one_of_each):
            db.rows(InboxItem).filter(pk__in=some).update(notice_at=now)
        return db.rows(Job).filter(pk__in=ids).update(awaited_at=None)

    ended = db.rows(Job).filter(awaited_at__lte=now, finished_at__isnull=False)
    ended = ended.exclude(result_json=PENDING)
    return damage.contain(ended, "reported to its parent", deliver_all)
