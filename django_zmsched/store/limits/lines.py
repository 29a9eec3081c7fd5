"""The jobs that are held under a key, in the order in which they are let through."""

from collections.abc import Collection, Mapping
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery

from ...models import Job, LimitKey
from .. import db
from ..vendors import postgres_stages


def _line(key: str | OuterRef, ordered: bool) -> QuerySet[Job]:
    pending = db.rows(Job).filter(limit_key=key, state="pending")
    if ordered:  # The first in order may be waiting to retry, and then nobody passes it.
        return pending.order_by("due_at", "id")
    return pending.filter(stage="held").order_by("-priority", "next_attempt_at", "id")


def lock_first(key: str, ordered: bool, most: int) -> list[UUID]:
    """Unless the limit is ordered, a job that a caller has locked is passed over."""
    line = _line(key, ordered)
    if ordered:
        first = list(line.values_list("pk", flat=True)[:1])
        line = db.rows(Job).filter(pk__in=first, state="pending", stage="held")
    return list(db.lock_available(line).values_list("pk", flat=True)[:most])


def let_through(wanted: Mapping[str, int], ordered: bool) -> Mapping[str, list[str]]:
    """Make up to so many jobs of each key ready. Returns their ids, by key."""
    if not wanted:
        return {}
    if db.vendor().has_own_job_statements:
        return postgres_stages.admit(db.connection(), wanted, ordered=ordered)
    found = {key: lock_first(key, ordered, wanted[key]) for key in holding(wanted, ordered)}
    ids = [id for each in found.values() for id in each]
    for some in db.slices(ids):
        db.rows(Job).filter(pk__in=some).update(stage="ready")
    return {key: [id.hex for id in each] for key, each in found.items()}


def holding(keys: Collection[str], ordered: bool) -> list[str]:
    """Those of the keys whose next job waits for nothing but room."""
    first = Subquery(_line(OuterRef("pk"), ordered).values("stage")[:1])
    stages = db.rows(LimitKey).filter(pk__in=keys).annotate(first=first).values_list("pk", "first")
    return [key for key, stage in stages if stage == "held"]
