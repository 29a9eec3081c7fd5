"""Stores the events that are sent to workflows, and suspends and wakes workflows."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import QuerySet

from ...exceptions import InvalidOption
from ...models import InboxItem, Job
from ...models.jobs import UNFINISHED
from ...models.schema import Stamp
from .. import db, lines, requests, vendors, wakeups
from ..jobs import changes, damage, keys, lifecycle
from ..records import Awaited, Wait

MOST_EVENTS = 10_000
#: The most events that follow one count before the next. Senders that do not see each other's
#: events spend the same allowance, so this also bounds how far each can go past `MOST_EVENTS`.
_MOST_UNCOUNTED = 1000
_WHILE_LOCKED = timedelta(seconds=0.1)
#: Finds a job's earliest unreceived event of one name. The name is given as a range, so that only
#: one index has this order. Given an equality, PostgreSQL may walk the primary key instead, past
#: every event that has been received. Given BETWEEN, MariaDB sorts all that are waiting.
_HEAD = f"""(SELECT id FROM {InboxItem._meta.db_table}
WHERE job_id = %s AND state = 'sent' AND name >= %s AND name <= %s ORDER BY name, id LIMIT 1)"""


def unreceived(job_id: UUID | str) -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(job_id=job_id, state="sent")


def awaited(job_id: UUID | str) -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(job_id=job_id, state="awaited")


def _digest(name: str, dedupe_key: str) -> str:
    return keys.digest(f"{name}\n{dedupe_key}")


def has(job_id: UUID, name: str, dedupe_key: str) -> bool:
    """Whether the job has been sent an event with this name and key."""
    return db.rows(InboxItem).filter(job_id=job_id, key_digest=_digest(name, dedupe_key)).exists()


@db.retried
def put(job_id: UUID, name: str, value_json: str, dedupe_key: str | None) -> None:
    """Store an event for a job. It does not lock the job, so a long transaction blocks nobody."""
    digest = dedupe_key and _digest(name, dedupe_key)
    if not (allowance := _allowance(job_id)):
        if dedupe_key and has(job_id, name, dedupe_key):
            return
        allowance = min(MOST_EVENTS - unreceived(job_id).count(), _MOST_UNCOUNTED)
    if allowance <= 0:
        raise InvalidOption(f"job {job_id} has {MOST_EVENTS:,} events waiting, and takes no more")
    now = db.now()
    event = InboxItem(job_id=job_id, name=name, state="sent", value_json=value_json)
    event.key_digest, event.sent_at, event.notice_at = digest, now, now
    event.allowance = allowance - 1
    # Ignore a duplicate in SQL, since PostgreSQL would log a failed insert with its values.
    db.rows(InboxItem).bulk_create([event], ignore_conflicts=bool(digest))
    wakeups.announce()


def _allowance(job_id: UUID) -> int:
    """Return how many more events are sure to fit, without counting those that are waiting.

    Each event passes on what is left, so senders share no row that they would have to lock.
    """
    # The job's id is given as a range for the same reason as the name in `_HEAD`.
    events = db.rows(InboxItem).filter(
        job_id__gte=job_id, job_id__lte=job_id, sent_at__isnull=False
    )
    for allowance in events.order_by("-job_id", "-id").values_list("allowance", flat=True)[:1]:
        return allowance or 0
    return min(MOST_EVENTS, _MOST_UNCOUNTED)


def _heads(job_id: UUID | str, names: Sequence[str]) -> Iterator[int]:
    """Yield the id of the job's earliest unreceived event of each name that has one."""
    connection = db.connection()
    stored_id = InboxItem._meta.get_field("job_id").get_db_prep_value(job_id, connection)
    for some in db.slices(names, db.BATCH // 3):
        params = [each for name in some for each in (stored_id, name, name)]
        sql = f"SELECT {', '.join([_HEAD] * len(some))}"
        yield from filter(None, vendors.base.row(connection, sql, params))


def first(job_id: str, names: Sequence[str]) -> InboxItem | None:
    """Return the job's earliest unreceived event that has one of these names."""
    if len(names) == 1:  # This is `_HEAD` for the whole row, which saves a statement.
        named = unreceived(job_id).filter(name__gte=names[0], name__lte=names[0])
        return named.order_by("name", "id").first()
    earliest = min(_heads(job_id, names), default=None)
    return db.rows(InboxItem).filter(pk=earliest).first() if earliest else None


def mark_received(event: InboxItem) -> None:
    """Mark an event as received, and clear its value, which the workflow's step now stores.

    The row is kept, so that a duplicate of the event is still recognised.
    """
    db.rows(InboxItem).filter(pk=event.pk).update(state="received", value_json=None)


def links_of(job_id: UUID, call: Awaited) -> QuerySet[InboxItem]:
    """Return the rows for the child jobs that this `ctx.call` or `ctx.gather` still waits for."""
    links = awaited(job_id).filter(name=call.name)
    return links.filter(use=call.use) if call.use else links


def is_over(job_id: UUID, calls: Sequence[Awaited]) -> bool:
    """Whether the suspended job can go on."""
    # It can if an awaited event has arrived, or if all the children of one wait have finished.
    events = sorted({name for call in calls for name in call.events})
    if any(_heads(job_id, events)):
        return True
    # Children tend to finish in order, so a search from the last passes no dead index entries.
    waits = (links_of(job_id, call).order_by("-id") for call in calls if call.is_for_children)
    return any(not links.values_list("pk")[:1] for links in waits)


def begin_wait(job: Job, now: datetime, wait: Wait) -> None:
    # Check once more whether the wait is over. An event may have arrived after the handler last
    # looked, and `wake` ignores a job that is still running. Both functions hold the job's lock, so
    # one of them sees the event.
    lifecycle.wait(job, now, wait._replace(until=now) if is_over(job.id, wait.calls) else wait)
    # Check for a deadlock only if this job can block another: as a child, or under a limit.
    if (job.awaited_at or job.limit_key) and all(call.is_for_children for call in wait.calls):
        requests.deadlock_check([job.id], now)


def wake(now: datetime) -> int:
    """Wake the jobs for which an awaited event has arrived, or whose children have finished.

    Returns the number of inbox rows that it read.
    """
    noticed = lines.noticed(now).order_by("notice_at")
    noticed = noticed.exclude(name="")  # Deadlock checks and batches' rows have no name.
    job_of = dict(noticed.values_list("pk", "job_id")[: db.BATCH])
    seen: set[UUID] = set()

    def look(jobs: QuerySet[Job]) -> int:
        seen.update(locked := _wake(jobs, now))
        return len(locked)

    if job_of:
        jobs = changes.jobs().filter(pk__in={*job_of.values()})
        damage.contain(jobs, "woken", look)
        # Clear `notice_at` on the inbox rows of the jobs that `_wake` has checked. If a job was
        # locked or could not be written, move `notice_at` a little later, so that the job is
        # checked again.
        unseen = jobs.filter(pk__in={*job_of.values()} - seen, state__in=UNFINISHED)
        busy = set(unseen.values_list("pk", flat=True))
        _renew([pk for pk, id in job_of.items() if id in busy], now + _WHILE_LOCKED)
        _renew([pk for pk, id in job_of.items() if id not in busy], None)
    return len(job_of)


@db.transactional
def _wake(jobs: QuerySet[Job], now: datetime) -> list[UUID]:
    """Wake each of these jobs whose wait is over, skipping any that is locked.

    Returns the ids of all the jobs that it checked, whether or not it woke them.
    """
    locked = list(db.lock_available(jobs))
    later = [job for job in locked if (job.state, job.stage) == ("pending", "later")]
    woken = [job for job in later if job.waits_for and is_over(job.id, lifecycle.awaited(job))]
    for job in woken:
        lifecycle.wake(job, now)
    changes.save(woken, now)
    return [job.id for job in locked]


@db.transactional
def _renew(ids: list[int], notice_at: datetime | None) -> None:
    free = db.lock_available(db.rows(InboxItem).filter(pk__in=ids)).values_list("pk", flat=True)
    db.rows(InboxItem).filter(pk__in=list(free)).update(
        notice_at=notice_at, stamp=notice_at and Stamp()
    )
