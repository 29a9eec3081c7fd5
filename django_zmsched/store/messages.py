"""The rows behind a relay's messages."""

from ..context import Claim
from ..models import Job
from . import changes, db, lifecycle


def outstanding(queue: str) -> int:
    return db.rows(Job).filter(state="published", queue=queue).count()


@db.transactional
def pick_up(id: str, token: int, replica: str) -> Claim | None:
    """Claim a relayed job for a worker of the fleet, unless the message is a duplicate or stale."""
    job = db.rows(Job).select_for_update().filter(pk=id).first()
    if job is None:
        return None
    # The message can outrun the relay's mark. And any message will do for a published job,
    # so that a fleet slower than our patience still gets on.
    unmarked = job.state == "running" and job.token == token and job.started_at is None
    if job.state != "published" and not unmarked:
        return None
    lifecycle.pick_up(job, now := db.now(), replica)
    changes.save([job], now)
    return Claim._make(getattr(job, field) for field in Claim._fields)._replace(id=str(job.id))
