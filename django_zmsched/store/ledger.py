"""What callers and operators do to accepted jobs. These wait for locks, and join a transaction."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from django.db.models import Q

from ..models import Job, PausedQueue
from ..prepared import check_expiry
from . import changes, db, keys, lifecycle, wakeups


def find(names: Iterable[str], dedupe_key: str) -> Job | None:
    job = next(iter(db.rows(Job).filter(keys.holder(names, dedupe_key))), None)
    if job and job.finished and keys.lapsed(job.finished_at, job.dedupe_seconds, db.now()):
        return None
    return job


def move(which: Q, due_at: datetime) -> int:
    def change(job: Job, now: datetime) -> bool:
        if job.finished:
            return False
        check_expiry(lifecycle.options(job).get("expires"), due_at)
        lifecycle.move(job, now, due_at)
        return True

    return _apply(which, change)


def cancel(which: Q) -> int:
    def change(job: Job, now: datetime) -> bool:
        if not job.finished:
            lifecycle.cancel(job, now)
            return True
        if job.state != "cancelled":
            lifecycle.note(job, now, "cancel-too-late", state=job.state)
        return False

    return _apply(which, change)


def replay(which: Q) -> int:
    return _apply(which, _if(lambda job: job.state == "dead", lifecycle.replay))


def hurry(which: Q) -> int:
    waits = _if(lambda job: job.state == "pending" and job.stage == "later", lifecycle.hurry)
    return _apply(which, waits)


def in_batches(action: Callable[[Q], int], which: Q) -> Iterator[int]:
    """Act on all that match, a transaction a batch. Yields how many each batch changed."""
    matching = db.rows(Job).filter(which).order_by("pk").values_list("pk", flat=True)
    # Up to the newest that matches now, or a busy queue would keep this going for ever.
    if newest := matching.last():
        rest = matching = matching.filter(pk__lte=newest)
        while ids := list(rest[: db.BATCH]):
            yield action(which & Q(pk__in=ids))
            rest = matching.filter(pk__gt=ids[-1])


def _if(
    applies: Callable[[Job], bool], step: Callable[[Job, datetime], None]
) -> Callable[[Job, datetime], bool]:
    def change(job: Job, now: datetime) -> bool:
        if fits := applies(job):
            step(job, now)
        return fits

    return change


@db.transactional
def _apply(which: Q, change: Callable[[Job, datetime], bool]) -> int:
    # The lock settles the race with the completion marker: one of the two sees the other's result.
    locked = list(changes.jobs().filter(which).select_for_update().order_by("pk"))
    now = db.now()
    before = [job.history_json for job in locked]
    changed = sum(change(job, now) for job in locked)
    changes.save([j for j, was in zip(locked, before, strict=True) if j.history_json != was], now)
    return changed


def pause_queue(name: str) -> bool:
    return db.rows(PausedQueue).get_or_create(name=name, defaults={"paused_at": db.now()})[1]


def resume_queue(name: str) -> bool:
    resumed, _ = db.rows(PausedQueue).filter(name=name).delete()
    wakeups.announce()
    return bool(resumed)
