"""The rows behind a relay's messages."""

from collections.abc import Collection

from django.db.models import Q

from ..context import Claim
from ..models import Job
from . import changes, db, lifecycle


class Locked(Exception):
    """Somebody is changing the row, so it is too early to tell what the message is worth."""


def outstanding(queue: str) -> int:
    """With those that may be sent and not yet marked: counted first, so that none is missed."""
    jobs = db.rows(Job).filter(queue=queue)
    unmarked = jobs.filter(state="running", started_at=None).count()
    return unmarked + jobs.filter(state="published").count()


@db.transactional
def pick_up(id: str, token: int, replica: str, names: Collection[str]) -> Claim | None:
    """Claim a relayed job for a worker of the fleet, unless the message is a duplicate or stale."""
    # The message can outrun the relay's mark. And any message will do for a published job,
    # so that a fleet slower than our patience still gets on.
    waiting = Q(state="published") | Q(state="running", token=token, started_at=None)
    candidate = db.rows(Job).filter(waiting, pk=id)
    job = next(iter(db.unlocked(candidate)), None)
    if job is None and candidate.exists():
        raise Locked
    # A job that this code lacks stays published, and is sent again when nobody has picked it up.
    if job is None or job.name not in names:
        return None
    lifecycle.pick_up(job, now := db.now(), replica)
    changes.save([job], now)
    return Claim._make(getattr(job, field) for field in Claim._fields)._replace(id=str(job.id))
