"""What callers and operators do to accepted jobs. These wait for locks, and join a transaction."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from django.db.models import Q

from ...declare.prepared import check_expiry
from ...exceptions import InvalidOption
from ...models import Job, PausedQueue
from ...models.jobs import UNFINISHED
from .. import db, wakeups
from . import changes, keys, lifecycle

#: The jobs that each of an operator's actions changes.
APPLIES = {
    "run": Q(state="pending", stage="later") | Q(state="published"),
    "move": Q(state__in=UNFINISHED),
    "cancel": Q(state__in=UNFINISHED),
    "replay": Q(state="dead", finished_at__isnull=False),
}


def find(names: Iterable[str], dedupe_key: str) -> Job | None:
    job = next(iter(db.rows(Job).filter(keys.holder(names, dedupe_key))), None)
    if job and job.finished and keys.lapsed(job.finished_at, job.dedupe_seconds, db.now()):
        return None
    return job


def move(which: Q, due_at: datetime, expiring: set[Job] | None = None) -> int:
    """A job that would expire before that date raises, or else is left and put in `expiring`."""

    def change(job: Job, now: datetime) -> None:
        try:
            check_expiry(lifecycle.options(job).get("expires"), due_at)
        except InvalidOption:
            if expiring is None:
                raise
            expiring.add(job)
        else:
            lifecycle.move(job, now, due_at)

    return len(set(_apply(which & APPLIES["move"], change)).difference(expiring or ()))


def cancel(which: Q) -> int:
    def change(job: Job, now: datetime) -> None:
        if job.finished:
            lifecycle.note_request(job, now, "cancel-too-late", state=job.state)
        else:
            lifecycle.cancel(job, now)

    changed = _apply(which & ~Q(state="cancelled"), change)
    return sum(job.state == "cancelled" for job in changed)


def replay(which: Q) -> int:
    return len(_apply(which & APPLIES["replay"], lifecycle.replay))


def hurry(which: Q) -> int:
    return len(_apply(which & APPLIES["run"], lifecycle.hurry))


def in_batches(action: Callable[[Q], int], which: Q) -> Iterator[int]:
    """Act on all that match, a transaction a batch. Yields how many each batch changed."""
    matching = db.rows(Job).filter(which).order_by("pk").values_list("pk", flat=True)
    # Up to the newest that matches now, or a busy queue would keep this going for ever.
    if newest := matching.last():
        rest = matching = matching.filter(pk__lte=newest)
        while ids := list(rest[: db.BATCH]):
            yield action(which & Q(pk__in=ids))
            rest = matching.filter(pk__gt=ids[-1])


@db.transactional
def _apply(which: Q, change: Callable[[Job, datetime], None]) -> list[Job]:
    # The lock settles the race with the completion marker: one of the two sees the other's result.
    locked = list(changes.jobs().filter(which).select_for_update().order_by("pk"))
    now = db.now()
    for job in locked:
        change(job, now)
    changes.save(locked, now)
    return locked


def pause_queue(name: str) -> bool:
    return db.rows(PausedQueue).get_or_create(name=name, defaults={"paused_at": db.now()})[1]


def resume_queue(name: str) -> bool:
    resumed, _ = db.rows(PausedQueue).filter(name=name).delete()
    wakeups.announce()
    return bool(resumed)
