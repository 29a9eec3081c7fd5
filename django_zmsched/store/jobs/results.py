"""Makes jobs done: many at a time after they return, or one inside its handler's transaction."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime

from django.db.models import Q, QuerySet

from ...declare.results import NEVER_RETURNED, PENDING
from ...models import Job, Replica
from .. import db, encrypting, engines, requests, wakeups
from ..bookmarks import indexes, looks
from ..records import Claim, ClaimKey
from ..transitions import Transition
from . import changes, claims, endings, sweeps


def complete(done: Sequence[Transition]) -> list[Transition]:
    """Mark jobs as done without loading their rows, and return the transitions not written.

    A job is skipped if, for example, its row is locked or this worker no longer owns it.
    """
    left, engine = [], engines.current()
    for some in db.slices(done, engine.most_completed):
        for chunk in _by_size(some):
            left += (missed := engine.complete(chunk))
            if any(each.claim.awaited_at for each in chunk):
                wakeups.announce()
            endings.announce(_ended(chunk, missed))
    return left


def _by_size(done: Sequence[Transition]) -> Iterator[Sequence[Transition]]:
    with_text = (each for each in done if each.result_json or each.detail_json)
    size = sum(len(each.result_json or "") + len(each.detail_json or "") for each in with_text)
    if size <= db.BATCH_BYTES or len(done) == 1:
        yield done
    else:
        yield from _by_size(done[: len(done) // 2])
        yield from _by_size(done[len(done) // 2 :])


def _ended(done: Sequence[Transition], missed: Sequence[Transition]) -> Iterator[endings.Ending]:
    left = {each.claim.key for each in missed}
    for claim in (each.claim for each in done):
        if claim.key not in left:
            yield claim.id, claim.name, "done", ""


def mark_done(done: Transition, lease: float, *, again: bool = False, last: bool = False) -> bool:
    """Mark the job as done inside its handler's transaction.

    Returns False if this worker has lost the job. Pass `again` if this run has marked the job done
    before, and that was not rolled back. Pass `last` if nothing but the commit follows.
    """
    claim, [done] = done.claim, encrypting.transitions([done])
    if claim.awaited_at:
        wakeups.announce()
    if claim.limit_key:
        requests.admission([claim.limit_key], db.now())
    # The row stays locked until the commit. If the job was cancelled, moved or taken over before
    # this, the update matches nothing. Any such change after it must wait for the handler's commit.
    marked = engines.current().mark_done(done, lease, again=again, last=last)
    if marked and not again:
        endings.announce([(claim.id, claim.name, "done", "")])
    return marked


def mark_all_done(done: Sequence[Transition], others: Sequence[Claim], lease: float) -> bool:
    """Mark the items of a bulk job's call as done, inside its handler's transaction.

    `others` are the call's items that have failed. Returns False, and marks none, if this worker
    has lost any item of either kind.
    """
    keys = sorted([*(each.claim.key for each in done), *(each.key for each in others)])
    db.vendor().limit_idling(db.connection(), lease)
    # Lock them in the order in which a cancel of many jobs does, so that the two cannot deadlock.
    for some in db.slices(keys):
        rows = db.rows(Job).filter(pk__in=[id for id, *_ in some]).select_for_update()
        found = rows.order_by("pk").values_list("id", "token", "claim_id", "state")
        if {(str(id), *rest) for id, *rest in found} != {(*key, "running") for key in some}:
            return False
    return not complete(encrypting.transitions(done))


def pending() -> QuerySet[Job]:
    """Return the jobs that are marked done, and whose handlers have yet to return."""
    unreported = changes.jobs().filter(awaited_at__isnull=False, finished_at__isnull=False)
    return unreported.filter(looks.past_the_dead(indexes.AWAITED), result_json=PENDING)


def give_up_pending(now: datetime, replica: str, held: Callable[[], Collection[ClaimKey]]) -> int:
    """Stop waiting for the results of jobs that called `mark_done()` but will never return.

    That is so if the job's replica has died. It is also so if the job belongs to this replica, but
    is not among the claims that `held()` says it is still working on.
    """
    overdue = pending().filter(awaited_at__lte=now)
    ours = overdue.filter(replica=replica).only("token", "claim_id")
    strays = {claims.key_of(job) for job in ours}.difference(held())
    orphaned = ~Q(replica__in=db.rows(Replica).values("name"))

    def give_up(job: Job, now: datetime) -> None:
        job.result_json = NEVER_RETURNED

    lost = overdue.filter(orphaned | Q(pk__in=[id for id, *_ in strays][: db.BATCH]))
    return sweeps.sweep(lost, "left without a result", give_up)
