"""Asks housekeeping to look at a limit's key or at a waiting job, once the caller has committed."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from uuid import UUID

from ..declare import limits
from ..models import AdmissionRequest, InboxItem
from . import db, wakeups


def admission(limit_keys: Iterable[str | None], at: datetime) -> None:
    """Have these keys checked for room at that time, and their held jobs let through."""
    if keys := {key for key in limit_keys if key}:
        db.rows(AdmissionRequest).bulk_create(
            AdmissionRequest(limit_key=key, limit_name=limits.name_of(key), at=at) for key in keys
        )
        wakeups.announce()


def deadlock_check(ids: Iterable[UUID], now: datetime) -> None:
    """Have housekeeping find out whether these jobs wait for themselves."""
    checks = [InboxItem(job_id=id, state="check", notice_at=now) for id in ids]
    db.rows(InboxItem).bulk_create(checks)


def deadlock_check_of_parents(ids: Sequence[UUID], now: datetime) -> None:
    """Have the parents of these jobs checked, since the jobs may now stand in an ordered line."""
    links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
    deadlock_check(set(links.values_list("job_id", flat=True)), now)
