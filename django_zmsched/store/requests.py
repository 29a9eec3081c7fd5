"""Asks housekeeping to check a limit, or to look for a deadlock, once the caller commits."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from uuid import UUID

from ..declare import limits
from ..models import AdmissionRequest, InboxItem
from . import db, wakeups


def admission(limit_keys: Iterable[str | None], at: datetime) -> None:
    """Ask housekeeping to check these limit keys at the time `at`.

    It will then make their waiting jobs claimable, as far as the limits allow.
    """
    if keys := {key for key in limit_keys if key}:
        admission_at(dict.fromkeys(keys, at))
        wakeups.announce()


def admission_at(times: Mapping[str, datetime]) -> None:
    """Ask for a check of each of these limit keys at its own time, without waking anybody."""
    rows = [(key, limits.name_of(key), db.stored_instant(at)) for key, at in times.items()]
    db.insert_values(AdmissionRequest, "limit_key, limit_name, at", rows)


def deadlock_check(ids: Iterable[UUID], now: datetime) -> None:
    """Have housekeeping check whether any of these jobs is in a cycle of waiting jobs."""
    checks = [InboxItem(job_id=id, state="check", notice_at=now) for id in ids]
    db.rows(InboxItem).bulk_create(checks)


def deadlock_check_of_parents(ids: Sequence[UUID], now: datetime) -> None:
    """Have housekeeping check the parents of these jobs for deadlock.

    Call it when the jobs may have come under an ordered limit, which could block them for ever.
    """
    links = db.rows(InboxItem).filter(child_id__in=ids, state="awaited")
    deadlock_check(set(links.values_list("job_id", flat=True)), now)
