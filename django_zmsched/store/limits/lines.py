"""The jobs that are held under a key, in the order in which they are let through."""

from collections.abc import Collection, Mapping
from typing import Any
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

from ...models import Job, LimitKey
from .. import db
from ..jobs import claims
from ..records import Claim
from ..vendors import postgres_stages


def _line(key: str | OuterRef, ordered: bool) -> QuerySet[Job]:
    pending = db.rows(Job).filter(limit_key=key, state="pending")
    if ordered:  # The first in order may be waiting to retry, and then nobody passes it.
        return pending.order_by("due_at", "id")
    return pending.filter(stage="held").order_by("-priority", "next_attempt_at", "id")


def _first(keys: Collection[str], ordered: bool, column: str) -> dict[str, Any]:
    """Return a column of the job that is next under each key, or None where there is no job."""
    first: Any = Subquery(_line(OuterRef("pk"), ordered).values(column)[:1])
    if ordered:
        begun = db.rows(Job).filter(pk=OuterRef("holder_id"), checkpoints__isnull=False)
        begun = begun.filter(limit_key=OuterRef("pk"), state="pending")
        first = Coalesce(Subquery(begun.values(column)), first)
    return dict(
        db.rows(LimitKey).filter(pk__in=keys).annotate(first=first).values_list("pk", "first")
    )


def first_in_order(key: str) -> Any:
    """Return the id of the pending job that is next under an ordered key, or None."""
    return _first([key], True, "id").get(key)


@db.retried
def hold(claim: Claim) -> None:
    """Keep an ordered line for a workflow, also from jobs that join it with an earlier date."""
    key = db.rows(LimitKey).filter(pk=claim.limit_key).exclude(holder_id=claim.id)
    # Two statements, since on MySQL a single one would lock the job too.
    if key.exists() and claims.matching(claim.key).exists():
        key.update(holder_id=claim.id)


def lock_first(key: str, ordered: bool, most: int) -> list[UUID]:
    """Unless the limit is ordered, a job that a caller has locked is passed over."""
    line = _line(key, ordered)
    if ordered:
        line = db.rows(Job).filter(pk=first_in_order(key), state="pending", stage="held")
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
    return [key for key, stage in _first(keys, ordered, "stage").items() if stage == "held"]
