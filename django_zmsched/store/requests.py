"""Asks housekeeping to check a limit, or to look for a deadlock, once the caller commits."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from uuid import UUID

from ..declare import limits
from ..models import AdmissionRequest, InboxItem
from . import db, wakeups


def admission(limit_keys: Iterable[str | None], at: datetime) -> None:
    """Have housekeeping let through, at `at`, the waiting jobs that these limit keys allow."""
    if keys := {key for key in limit_keys if key}:
        db.rows(AdmissionRequest).bulk_create(
            AdmissionRequest(limit_key=key, limit_name=limits.name_of(key), at=at) for key in keys
        )
        wakeups.announce()


def deadlock_check(ids: Iterable[UUID], now: datetime) -> None:
    """Have housekeeping check whether these jobs wait, through other jobs, for themselves."""
    checks = [InboxItem(job_id=id, state="check", notice_at=now) for id in ids]
    db.rows(InboxItem).bulk_create(checks)


def deadlock_check_of_parents(ids: Sequence[UUID], now: datetime) -> None:
    """Have these jobs' parents checked for deadlock, as an ordered limit may now block the jobs."""
    links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
    deadlock_check(set(links.values_list("job_id", flat=True)), now)
