"""Stores events, and begins and ends every wait."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from uuid import UUID

from django.db.models import QuerySet

from ... import payloads
from ...exceptions import InvalidOption
from ...models import InboxItem, Job
from ...models.jobs import UNFINISHED
from .. import db, requests, wakeups
from ..jobs import changes, damage, keys, lifecycle
from ..records import Awaited, Wait

MOST_EVENTS = 10_000
_WHILE_LOCKED = timedelta(seconds=0.1)


def unreceived(job_id: UUID | str) -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(job_id=job_id, state="sent")


def awaited(job_id: UUID | str) -> QuerySet[InboxItem]:
    return db.rows(InboxItem).filter(job_id=job_id, state="awaited")


@db.retried
def put(job_id: UUID, name: str, value_json: str, dedupe_key: str | None) -> None:
    """Put an event in a job's inbox. It locks no job, so a long transaction holds up nobody."""
    digest = dedupe_key and keys.digest(f"{name}\n{dedupe_key}")
    if unreceived(job_id).count() >= MOST_EVENTS:
        if digest and db.rows(InboxItem).filter(job_id=job_id, key_digest=digest).exists():
            return
        raise InvalidOption(f"job {job_id} has {MOST_EVENTS:,} events waiting, and takes no more")
    now, value_json = db.now(), payloads.escaped(value_json)
    event = InboxItem(job_id=job_id, name=name, state="sent", value_json=value_json)
    event.key_digest, event.sent_at, event.notice_at = digest, now, now
    # A repeat must not fail, since PostgreSQL logs a failed statement with its values.
    db.rows(InboxItem).bulk_create([event], ignore_conflicts=bool(digest))
    wakeups.announce()


def first(job_id: str, names: Sequence[str]) -> InboxItem | None:
    """Return the earliest event that has one of these names, by a seek for each."""
    heads = (unreceived(job_id).filter(name=name).order_by("id").first() for name in names)
    return min(filter(None, heads), key=attrgetter("pk"), default=None)


def mark_received(event: InboxItem) -> None:
    """Mark an event as received. Its row stays for the dedupe key; the checkpoint has its value."""
    db.rows(InboxItem).filter(pk=event.pk).update(state="received", value_json=None)


def links_of(job_id: UUID, call: Awaited) -> QuerySet[InboxItem]:
    """Return the children that a call still waits for."""
    links = awaited(job_id).filter(name=call.name)
    return links.filter(use=call.use) if call.use else links


def is_over(job_id: UUID, calls: Sequence[Awaited]) -> bool:
    """Whether an event or the last child has come for one of the calls."""
    events = sorted({name for call in calls for name in call.events})
    if any(unreceived(job_id).filter(name__in=some).exists() for some in db.slices(events)):
        return True
    return any(not links_of(job_id, call).exists() for call in calls if call.is_for_children)


def begin_wait(job: Job, now: datetime, wait: Wait) -> None:
    # This look prevents a lost wake-up. An item may arrive after the handler's last look, and
    # `wake` drops its notice if the job still runs. Both hold the job's lock, so one of them sees
    # it.
    lifecycle.wait(job, now, wait._replace(until=now) if is_over(job.id, wait.calls) else wait)
    # Only a job that holds up another can be part of a cycle.
    if (job.awaited_at or job.limit_key) and all(call.is_for_children for call in wait.calls):
        requests.deadlock_check([job.id], now)


def wake(now: datetime) -> int:
    """Wake the jobs that have a notice and whose wait is over. Returns how many notices it read."""
    noticed = db.rows(InboxItem).filter(notice_at__lte=now).order_by("notice_at")
    noticed = noticed.exclude(name="")  # Nameless items are deadlock checks and batches' waits.
    job_of = dict(noticed.values_list("pk", "job_id")[: db.BATCH])
    seen: set[UUID] = set()

    def look(jobs: QuerySet[Job]) -> int:
        seen.update(locked := _wake(jobs, now))
        return len(locked)

    if job_of:
        jobs = changes.jobs().filter(pk__in={*job_of.values()})
        damage.contain(jobs, "woken", look)
        # A notice can be dropped once `_wake` has looked at its job. If the job was locked, or its
        # row refused the write, the notice is put off instead.
        unseen = jobs.filter(pk__in={*job_of.values()} - seen, state__in=UNFINISHED)
        busy = set(unseen.values_list("pk", flat=True))
        _renew([pk for pk, id in job_of.items() if id in busy], now + _WHILE_LOCKED)
        _renew([pk for pk, id in job_of.items() if id not in busy], None)
    return len(job_of)


@db.transactional
def _wake(jobs: QuerySet[Job], now: datetime) -> list[UUID]:
    """Wake those of the jobs whose wait is over. Returns the ids of all that it could lock."""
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
    db.rows(InboxItem).filter(pk__in=list(free)).update(notice_at=notice_at)
