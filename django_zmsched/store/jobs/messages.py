"""Counts the messages of jobs relayed through a Celery broker, and claims a message's job."""

from collections.abc import Collection

from django.db.models import Q, QuerySet

from ...models import Job
from .. import db, engines, faults
from ..bookmarks import looks
from ..records import Claim
from . import changes, damage, lifecycle


class Locked(Exception):
    """The job's row is locked, so it is too early to tell whether its message is stale."""


def outstanding(queue: str, own_unmarked: int) -> int:
    """Count the queue's broker messages that are being sent, or that no worker has picked up.

    Those being sent are counted first, so that one which is published meanwhile is not missed.
    Under an old snapshot that count would be slow, and the caller's `own_unmarked` stands for it.
    """
    sending = db.rows(Job).filter(queue=queue, state="running", started_at=None)
    unmarked = own_unmarked if looks.are_in_use() else sending.count()
    return unmarked + engines.current().count_published(queue)


def pick_up(id: str, token: int, replica: str, names: Collection[str]) -> Claim | None:
    """Claim a job for the Celery worker that got its message.

    Returns None if the message is stale, or if this worker's code does not define the job.
    """
    # A message may arrive before its sender has changed the job from `running` to `published`. Its
    # token must then match the job's. Once the job is `published`, even an older message for it is
    # accepted, so that workers which are slow to reach their messages still make progress.
    waiting = Q(state="published") | Q(state="running", token=token, started_at=None)
    candidate = db.rows(Job).filter(waiting, pk=id)
    claim: Claim | None = None

    def take() -> None:
        nonlocal claim
        claim = _pick_up(candidate, replica, names)

    try:
        take()
    except Exception as error:
        if not faults.is_bad_row(error):
            raise
        damage.set_aside(candidate, id, "picked up", error, take)
    return claim


@db.transactional
def _pick_up(candidate: QuerySet[Job], replica: str, names: Collection[str]) -> Claim | None:
    job = next(iter(db.lock_available(candidate)), None)
    if job is None and candidate.exists():
        raise Locked
    # A job that this worker's code does not define stays published, and is sent again later.
    if job is None or job.name not in names:
        return None
    lifecycle.pick_up(job, now := db.now(), replica)
    changes.save([job], now)
    return Claim._make(getattr(job, field) for field in Claim._fields)._replace(id=str(job.id))
