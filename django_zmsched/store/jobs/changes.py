"""Locks jobs for `lifecycle` to change, and writes them back."""

from collections.abc import Sequence
from datetime import datetime

from django.db.models import QuerySet

from ...models import Job
from .. import db, requests, wakeups
from . import endings

_CHANGING = [
    "state",
    "reason",
    "stage",
    "token",
    "claim_id",
    "revoked_claim_id",
    "alone_token",
    "timed_out_token",
    "orphaned_token",
    "published_for",
    "lost_messages",
    "failed_publishes",
    "waits_for",
    "waits_json",
    "awaited_at",
    "attempts",
    "crashes",
    "setbacks",
    "replica",
    "due_at",
    "next_attempt_at",
    "expires_at",
    "started_at",
    "finished_at",
    "key_scope",
    "dedupe_seconds",
    "limit_key",
    "result_json",
    "progress_json",
    "detail_json",
    "history_json",
    "error_type",
    "error_text",
    "error",
]


def jobs() -> QuerySet[Job]:
    return db.rows(Job).defer("payload_json")


def save(changed: Sequence[Job], now: datetime, also: Sequence[str] = ()) -> None:
    db.update_each(changed, [*_CHANGING, *also])
    # Whatever the change was, it may have freed room under the job's limit.
    requests.admission((job.limit_key for job in changed), now)
    if any(job.state == "pending" or job.batch_id or job.awaited_at for job in changed):
        wakeups.announce()
    endings.announce((job.id, job.name, job.state, job.reason) for job in changed if job.just_ended)
