from collections.abc import Sequence
from datetime import datetime

from django.db.models import QuerySet

from ...models import Job
from .. import db, requests, wakeups
from . import cleanups, endings

#: `save` leaves these columns alone, unless it is asked for them with `also`.
_RARELY_CHANGING = {
    *("id", "name", "enqueued_at", "batch_id", "dedupe_key", "coalesce_key", "key_digest"),
    *("debounce_key", "fair_key", "blocked_at"),
    *("queue", "priority", "payload_json", "metadata_json", "options_json", "correlation_id"),
    *("checkpoints", "kept_until", "stamp"),
}
_CHANGING = [field.name for field in Job._meta.fields if field.name not in _RARELY_CHANGING]


def jobs() -> QuerySet[Job]:
    return db.rows(Job).defer("payload_json")


def save(changed: Sequence[Job], now: datetime, also: Sequence[str] = ()) -> None:
    db.update_each(changed, [*dict.fromkeys([*_CHANGING, *also])])
    # Any change may mean that a job no longer counts against its limit, so ask housekeeping to
    # check whether the limit now allows another job.
    requests.admission((job.limit_key for job in changed), now)
    if any(job.state == "pending" or job.batch_id or job.awaited_at for job in changed):
        wakeups.announce()
    cancelled = [job for job in changed if job.just_ended and job.state == "cancelled"]
    cleanups.enqueue([job.id for job in cancelled if job.checkpoints], now)
    endings.announce((job.id, job.name, job.state, job.reason) for job in changed if job.just_ended)
