"""Jobs that belong together: those of a batch, and those under one key of a limit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Count, Min, Q

from ..models import Batch, Job, LimitKey
from ..models.jobs import UNFINISHED
from ..store import db


@dataclass
class Progress:
    batch: Batch
    #: Of the members that are not done.
    states: Counter[str] = field(default_factory=Counter)

    @property
    def unfinished(self) -> int:
        return sum(self.states[state] for state in UNFINISHED)

    @property
    def failed(self) -> int:
        return self.states["dead"] + self.states["cancelled"]

    @property
    def finished(self) -> int:
        return self.batch.total - self.unfinished

    @property
    def done(self) -> int:
        return self.finished - self.failed


def progress(batches: Sequence[Batch]) -> list[Progress]:
    """Done members are most of them, and may have been pruned, so they are not read."""
    found = {batch.id: Progress(batch) for batch in batches}
    members = db.rows(Job).filter(batch_id__in=found, state__in=[*UNFINISHED, "dead", "cancelled"])
    for id, state, count in members.values_list("batch_id", "state").annotate(Count("state")):
        assert id is not None
        found[id].states[state] = count
    return list(found.values())


def busiest_keys(most: int = 50) -> list[dict[str, Any]]:
    limited = db.rows(Job).filter(limit_key__isnull=False)
    held = Q(state="pending", stage="held")
    waiting = limited.filter(held).values_list("limit_key")
    counted = waiting.annotate(held=Count("*"), since=Min("next_attempt_at")).order_by("-held")
    backlog = {key: (count, since) for key, count, since in counted[:most]}
    running: Counter[str] = Counter()
    for state in ("running", "published"):
        by_key = limited.filter(state=state).values_list("limit_key").annotate(Count("state"))
        running.update(dict(by_key))
    keys = [*backlog, *(key for key, _ in running.most_common() if key not in backlog)][:most]
    policies = dict(db.rows(LimitKey).filter(pk__in=keys).values_list("key", "policy"))
    return [
        {
            "key": key,
            "policy": policies.get(key, ""),
            "running": running[key],
            "held": backlog.get(key, (0, None))[0],
            "held_since": backlog.get(key, (0, None))[1],
        }
        for key in keys
    ]
