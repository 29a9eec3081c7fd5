"""Says how each lease stands, and which schedule and run it belongs to."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from ..models import Lease, Schedule
from ..store import db
from ..store.schedules import runs


class Holding(NamedTuple):
    lease: Lease
    #: One of `held`, `expired` and `released`.
    state: str
    left: timedelta
    #: The id of the unfinished run that it is held for, or "".
    held_for: str
    schedule_id: int | None = None
    last_run_id: UUID | None = None

    @property
    def run_id(self) -> UUID | str | None:
        return self.held_for or self.last_run_id


def holdings(leases: Sequence[Lease], now: datetime) -> list[Holding]:
    found = []
    for some in db.slices(leases):
        own = db.rows(Schedule).filter(name__in=[each.key for each in some])
        ids = {name: rest for name, *rest in own.values_list("name", "pk", "last_run_id")}
        held_for = runs.holding(some)
        for lease in some:
            left = lease.expires_at - now
            state = "released" if lease.released else "held" if left > timedelta() else "expired"
            found.append(Holding(lease, state, left, held_for[lease.key], *ids.get(lease.key, ())))
    return found
