"""Locks jobs for `lifecycle` to change, and writes them back."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet

from ...declare import limits
from ...models import AdmissionRequest, InboxItem, Job
from .. import db, wakeups
from ..vendors.postgres_sql import JOB, array, fetch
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
_LOADED = dict.fromkeys(each.attname for each in Job._meta.fields if each.name != "payload_json")


def jobs() -> QuerySet[Job]:
    return db.rows(Job).defer("payload_json")


def lock_available(ids: Collection[str]) -> list[Job]:
    """Those that nobody else has locked. Every failure comes this way."""
    if not db.vendor().has_own_job_statements:
        return list(db.lock_available(jobs().filter(pk__in=ids)))
    sql = f"SELECT {', '.join(_LOADED)} FROM {JOB} WHERE id = ANY(%(ids)s::uuid[])"
    rows = fetch(db.connection(), f"{sql} FOR UPDATE SKIP LOCKED", {"ids": array([*ids])})
    return [Job.from_db(db.alias(), _LOADED, row) for row in rows]


def save(changed: Sequence[Job], now: datetime, also: Sequence[str] = ()) -> None:
    db.update_each(changed, [*_CHANGING, *also])
    # Whatever the change was, it may have freed room under the job's limit.
    request_admission((job.limit_key for job in changed), now)
    if any(job.state == "pending" or job.batch_id or job.awaited_at for job in changed):
        wakeups.announce()
    endings.announce((job.id, job.name, job.state, job.reason) for job in changed if job.just_ended)


def check_for_deadlock(ids: Iterable[UUID], now: datetime) -> None:
    """Have housekeeping look, after the commit, whether these jobs wait for themselves."""
    checks = [InboxItem(job_id=id, state="check", notice_at=now) for id in ids]
    db.rows(InboxItem).bulk_create(checks)


def check_parents_for_deadlock(ids: Sequence[UUID], now: datetime) -> None:
    """For jobs that may now stand behind others in an ordered line."""
    links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
    check_for_deadlock(set(links.values_list("job_id", flat=True)), now)


def request_admission(limit_keys: Iterable[str | None], at: datetime) -> None:
    """Have these keys checked for room at that time, and their held jobs let through."""
    if keys := {key for key in limit_keys if key}:
        db.rows(AdmissionRequest).bulk_create(
            AdmissionRequest(limit_key=key, limit_name=limits.name_of(key), at=at) for key in keys
        )
        wakeups.announce()
