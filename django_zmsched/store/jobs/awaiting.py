"""Records who waits for a job, so that its outcome is reported to them."""

from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

from ...models import InboxItem, Job
from ...models.schema import Stamp
from .. import db, wakeups
from ..records import Awaited, Call

#: Makes a link wait again. The child's old ending goes, since `rekey` leaves such rows alone.
AGAIN = {"state": "awaited", "value_json": None, "error_text": None}


def link(waiter: str, call: Call | Awaited, children: Sequence[tuple[str, bool]]) -> None:
    """Record that the job or batch with the id `waiter` waits for these children.

    Each child is a pair of its id and `owned`, which says whether the waiter created the child or
    took it over, as opposed to only waiting for it.
    """
    shared = {"job_id": waiter, "name": call.name, "use": call.use, "state": "awaited"}
    db.rows(InboxItem).bulk_create(
        InboxItem(child_id=id, owned=owned, **shared) for id, owned in children
    )


def mark_existing(ids: Sequence[UUID | str], now: datetime) -> None:
    """Mark existing jobs as awaited, so that their outcomes are reported to their parents.

    They are locked, so that no outcome is reported before the new parent's wait has committed.
    """
    for some in db.slices(ids):
        children = db.rows(Job).filter(pk__in=some)
        list(children.select_for_update().order_by("pk").values_list("pk"))
        children.filter(awaited_at=None).update(awaited_at=now, stamp=Stamp())
        wakeups.announce()
