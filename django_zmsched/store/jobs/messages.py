"""The rows behind a relay's messages."""

from collections.abc import Collection

from django.db.models import Q, QuerySet

from ...models import Job
from .. import db, faults
from ..records import Claim
from . import changes, damage, lifecycle


class Locked(Exception):
    """Somebody is changing the row, so it is too early to tell what the message is worth."""


def outstanding(queue: str) -> int:
    """With those that may be sent and not yet marked: counted first, so that none is missed."""
    jobs = db.rows(Job).filter(queue=queue)
    unmarked = jobs.filter(state="running", started_at=None).count()
    return unmarked + jobs.filter(state="published").count()


def pick_up(id: str, token: int, replica: str, names: Collection[str]) -> Claim | None:
    """Claim a relayed job for the worker that got its message, unless that is stale."""
    # The message can outrun the relay's mark. And any message will do for a published job,
    # so that workers which are slower than the resending still get on.
    waiting = Q(state="published") | Q(state="running", token=token, started_at=None)
    candidate = db.rows(Job).filter(waiting, pk=id)
    claim: Claim | None = None

    def take() -> None:
        nonlocal claim
        claim = _pick_up(candidate, replica, names)

    try:
        take()
    except Locked:
        raise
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
    # A job that this code lacks stays published, and is sent again when nobody has picked it up.
    if job is None or job.name not in names:
        return None
    lifecycle.pick_up(job, now := db.now(), replica)
    changes.save([job], now)
    return Claim._make(getattr(job, field) for field in Claim._fields)._replace(id=str(job.id))
