"""Starts batches, and closes them when their members have finished.

A batch watches one unfinished member at a time, through an `InboxItem` row, just as a workflow
watches a child job. When that member ends, the row's `notice_at` is set. Housekeeping then either
closes the batch or makes it watch another member. So the end of any other member costs no more than
the end of an ordinary job.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, islice
from uuid import UUID

from django.db.models import Case, Count, Exists, OuterRef, Q, QuerySet, Subquery, Value, When
from django.db.models.functions import Coalesce
from django.db.models.lookups import Exact

from ..common import ids
from ..common.logs import logger
from ..declare import followers
from ..declare.prepared import Prepared
from ..models import Batch, InboxItem, Job
from ..models.jobs import FAILED, UNFINISHED
from ..models.schema import Stamp
from . import clock_steps, db, faults, lines, wakeups
from .bookmarks import indexes, looks
from .jobs import awaiting, inserts, new_rows, results
from .records import Call

_PAGE = 500
_CLOSED_AT_A_TIME = 50
_RENEWED = timedelta(seconds=5)
#: A batch waits for a member as a workflow waits for a child job, and this stands in for the
#: workflow's step. No real step has an empty name, so the name marks a batch's `InboxItem` rows.
_WAIT = Call("", 0, "batch")
#: Adds an `InboxItem` row in the state `member` for each job that the batch itself created.
_LIST_OWN = f"""INSERT INTO {InboxItem._meta.db_table} (job_id, name, state, child_id, place)
    SELECT batch_id, '', 'member', id, id FROM {Job._meta.db_table} WHERE batch_id = %s"""


def start(jobs: Iterable[Prepared], then: Prepared | None, on_failure: Prepared | None) -> Batch:
    batch = Batch(id=UUID(ids.new()), then_json=then and followers.encode(then))
    batch.on_failure_json = on_failure and followers.encode(on_failure)
    jobs = iter(jobs)
    first = list(islice(jobs, 1))
    batch.name = first[0].name if first else None
    # It is one transaction, so no replica sees the batch while members are still to come.
    with db.write():
        made = inserts.insert_many(chain(first, jobs), batch.id.hex, partial(_list_found, batch))
        if batch.joined:
            batch.joined = listed().filter(job_id=batch.id).count()
            db.execute(_LIST_OWN, [batch.id.hex])
        batch.total = made + (batch.joined or 0)
        batch.created_at = db.now()
        batch.save(using=db.alias(), force_insert=True)
        # The batch is woken by the end of one member, so link it to one that we have just created.
        # If all existed before, housekeeping picks one later. We would have to lock it, which
        # would keep it from starting until we commit.
        if own := _likely_last(_pending().filter(batch_id=batch.id)):
            _link(batch, own, batch.created_at)
        else:
            _leave_notices([batch.id], batch.created_at)
        wakeups.announce()
    return batch


def listed() -> QuerySet[InboxItem]:
    """Return the `InboxItem` rows that record which jobs are members of which batch.

    A batch that created all its members has no such rows, since their `batch_id` is enough.
    """
    return db.rows(InboxItem).filter(state="member")


def _list_found(batch: Batch, found: list[inserts.Placed]) -> None:
    """Add to the batch the jobs that were not created, because one with the same key existed.

    A job has only one `batch_id`, which may name another batch. So each of these members is
    recorded in an `InboxItem` row instead.
    """
    members = [
        InboxItem(
            job_id=batch.id,
            state="member",
            child_id=each.id,
            key_digest=each.id,
            place=each.offered,
        )
        for each in found
        if each.batch_id != batch.id
    ]
    db.rows(InboxItem).bulk_create(members, ignore_conflicts=True)  # A job may be given twice.
    batch.joined = batch.joined or len(members) or None


def _waits() -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(name=_WAIT.name, use=_WAIT.use)


def _pending() -> QuerySet[Job]:
    return db.rows(Job).filter(state="pending")


def _link(batch: Batch, member: UUID, now: datetime) -> None:
    db.rows(Job).filter(pk=member).update(awaited_at=now)
    awaiting.link(batch.id.hex, _WAIT, [(member.hex, False)])


def _lock_pending_member(batch: Batch) -> UUID | None:
    """Lock a pending member for the batch to watch, and return its id, or None if there is none.

    The lock keeps the member from ending before we have committed the row that watches it. A
    running member is never chosen: under REPEATABLE READ, our write to its row would make its
    handler's `mark_done()` fail.
    """
    member = _likely_last(_pending().filter(batch_id=batch.id))
    if member is None and batch.joined:
        found = listed().filter(job_id=batch.id).values("child_id")
        member = _likely_last(_pending().filter(pk__in=found))
    is_locked = member and db.lock_available(_pending().filter(pk=member)).values_list("pk")
    return member if is_locked else None


def _likely_last(members: QuerySet[Job]) -> UUID | None:
    """Pick the member that is due last, so that its end is probably the only one to follow up."""
    return members.order_by("-next_attempt_at", "-id").values_list("pk", flat=True).first()


def _leave_notices(ids: Iterable[UUID], now: datetime) -> None:
    shared = {"name": _WAIT.name, "use": _WAIT.use, "state": "batch", "notice_at": now}
    db.rows(InboxItem).bulk_create(InboxItem(job_id=id, **shared) for id in ids)


def follow_notices(now: datetime) -> int:
    """Check the open batches whose `notice_at` has come, usually because a watched member ended.

    Each is closed if all its members have finished, or else begins to watch a pending member. If
    its unfinished members are all running, it is left as it is, and the next call checks it again.
    Returns the number of batches that were closed or began to watch a member.
    """
    notices = lines.noticed(now).filter(Exact(db.unindexed("name"), _WAIT.name), use=_WAIT.use)
    state = Subquery(db.rows(Batch).filter(pk=OuterRef("job_id")).values("state"))
    ended = notices.alias(its=Coalesce(state, Value(""))).exclude(its="open")
    if outdated := list(ended.values_list("pk", flat=True)[: db.BATCH]):
        db.retried(db.rows(InboxItem).filter(pk__in=outdated).delete)()
    noticed = db.rows(Batch).filter(pk__in=notices.values("job_id"), state="open")
    if looks.are_in_use():
        _renew(notices, now)
        noticed = db.rows(Batch).filter(db.still("open"), pk__in=notices.values("job_id"))
    # A batch can close if no member is unfinished, and can watch a member if one is pending.
    movable = noticed.alias(first=Coalesce(_first_unfinished_state(), Value("pending")))
    ids = movable.filter(first="pending").order_by("-pk").values_list("pk", flat=True)
    # Only a batch that is closed or linked counts against the limit. Otherwise a few that are
    # stuck would use up every call, and older batches would never be reached.
    followed = filter(_follow_or_fail, ids[:_PAGE])
    return len(list(islice(followed, _CLOSED_AT_A_TIME)))


@db.transactional
def _renew(notices: QuerySet[InboxItem], now: datetime) -> None:
    """Move old notices to the end of their index.

    A notice stays while its batch's last members run. Under an old snapshot, every scan of notices
    would start at it, and read all the dead entries since.
    """
    old = db.lock_available(notices.filter(notice_at__lt=now - _RENEWED))
    ids = list(old.values_list("pk", flat=True)[: db.BATCH])
    db.rows(InboxItem).filter(pk__in=ids).update(notice_at=now, stamp=Stamp())


def _first_unfinished_state() -> Coalesce:
    """Return an expression for the state of one unfinished member of a batch, or NULL if none.

    Among the members that the batch created, a `pending` one is preferred.
    """
    unfinished = db.rows(Job).filter(batch_id=OuterRef("pk"), state__in=UNFINISHED)
    # This filter changes no result, since the names of the finished states sort before those of the
    # unfinished ones. But it lets PostgreSQL skip the finished jobs in the index.
    unfinished = unfinished.filter(state__gte=min(UNFINISHED))
    # Exists is avoided here, because the planner may turn it into a join over every unfinished job.
    own = Subquery(unfinished.order_by("state").values("state")[:1])
    found_job = db.rows(Job).filter(pk=OuterRef("child_id")).values("state")
    others = listed().filter(job_id=OuterRef("pk")).annotate(stands=Subquery(found_job))
    other = Subquery(others.filter(stands__in=UNFINISHED).values("stands")[:1])
    return Coalesce(own, Case(When(joined__gt=0, then=other)))


def notice_unlinked(now: datetime, below: UUID | None) -> tuple[int, UUID | None]:
    """Find open batches that are not watching any member, and have housekeeping check them.

    Release 1.1, for example, started batches that way. Each call reads one page of batches, with
    ids less than `below`. Returns the number of such batches found, and the `below` for the next
    page, which is None after the last page.
    """
    # A row dated after `soon` was written before the clock was set back. It might not come due for
    # a long time, so its batch is treated as watching no member.
    soon = now + clock_steps.SMALLEST
    is_awaited = Exists(db.rows(Job).filter(pk=OuterRef("child_id"), awaited_at__lte=soon))
    live = Q(notice_at__lte=soon) | Q(is_awaited, state="awaited")
    wait = Subquery(_waits().filter(live, job_id=OuterRef("pk")).values("pk")[:1])
    batches = db.rows(Batch).filter(Q(pk__lt=below) if below else Q(), state="open")
    page = list(batches.order_by("-pk").values_list("pk", wait)[:_PAGE])
    db.retried(_leave_notices)(unlinked := [id for id, item in page if item is None], now)
    return len(unlinked), page[-1][0] if len(page) == _PAGE else None


def _follow_or_fail(id: UUID) -> bool:
    """Call `_follow`. If the batch's data is damaged, mark the batch as failed instead.

    Otherwise the same error would recur on every pass, and keep other batches from closing.
    """
    try:
        return _follow(id)
    except Exception as error:
        if not faults.is_bad_row(error):
            raise
        why = faults.summary(error)
        logger.error("Batch %s has failed: its callback cannot be read or stored (%s)", id, why)
        still_open = db.rows(Batch).filter(pk=id, state="open")
        return bool(still_open.update(state="failed", finished_at=db.now()))


@db.transactional
def _follow(id: UUID) -> bool:
    """Have the batch watch a pending member, or close the batch if all members have finished.

    Returns False if neither is possible yet.
    """
    # The lock makes sure that only one replica closes the batch and enqueues its callback.
    batch = db.lock_available(db.rows(Batch).filter(db.still("open"), pk=id)).first()
    if batch is None:
        return False
    wait_ids = list(_waits().filter(job_id=id).values_list("pk", flat=True))
    waits = db.rows(InboxItem).filter(pk__in=wait_ids)
    if member := _lock_pending_member(batch):
        try:
            _link(batch, member, db.now())
        except Exception as error:
            if not faults.is_bad_row(error):
                raise
            # The member's row is damaged. Leave the batch open: it closes once that job has ended.
            db.connection().set_rollback(True)
            return False
        waits.delete()
        return True
    not_done = batch.jobs.order_by().filter(state__in=[*UNFINISHED, *FAILED])
    states = dict(not_done.values_list("state").annotate(Count("state")))
    if states.keys() & UNFINISHED:
        return False
    # Do not close while a member has called `mark_done()` but not yet returned its result. We look
    # for such members after reading the states, so as not to miss one that called it in between.
    looks.look(indexes.FOR_HOUSEKEEPING)
    pending = list(results.pending().values_list("pk", flat=True))
    if any(batch.jobs.filter(pk__in=some).exists() for some in db.slices(pending)):
        return False
    waits.delete()
    batch.state, batch.finished_at = "failed" if states else "done", db.now()
    batch.dead, batch.cancelled = states.get("dead", 0), states.get("cancelled", 0)
    if stored := batch.on_failure_json if states else batch.then_json:
        _call_back(batch, stored)
    batch.save(using=db.alias())
    return True


def _call_back(batch: Batch, stored: str) -> None:
    callback, metadata_json = followers.decode(stored)
    # `batch.joined` is the number of members that existed before the batch. The callback needs it
    # to build the queryset `ctx.batch.jobs`, so pass it along and save a query.
    callback.options = callback.options._replace(batch=batch.id, batch_joined=batch.joined)
    batch.callback_id = new_rows.store_follower(callback, metadata_json, db.now())
