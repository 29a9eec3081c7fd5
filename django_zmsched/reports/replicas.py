from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Self

from django.utils.translation import gettext as _

from ..models import PausedQueue, Replica
from ..store import db


@dataclass(frozen=True)
class Cluster:
    """A snapshot of the replicas, read once so that all parts of a page agree."""

    now: datetime
    replicas: list[Replica]

    @classmethod
    def read(cls) -> Self:
        return cls(db.now(), list(db.rows(Replica).order_by("id")))

    @cached_property
    def live(self) -> dict[str, Replica]:
        return {each.name: each for each in self.replicas if each.expires_at > self.now}

    @cached_property
    def working(self) -> list[Replica]:
        """List the live replicas, except Celery workers that only run jobs relayed to them."""
        return [each for each in self.live.values() if "fleet" not in each.serves]

    @cached_property
    def paused_queues(self) -> set[str]:
        return set(db.rows(PausedQueue).values_list("name", flat=True))

    @cached_property
    def declared(self) -> set[str]:
        return {name for each in self.working for name in each.serves.get("schedules", ())}

    @cached_property
    def local_schedules(self) -> dict[tuple[str, str], int]:
        """Count the replicas that run each once-per-replica schedule, by its name and timing."""
        found = [pair for each in self.working for pair in each.serves.get("local", {}).items()]
        return {pair: found.count(pair) for pair in sorted(set(found))}

    def handles(self, name: str, queue: str) -> bool:
        return any(
            name in each.serves.get("jobs", ()) and queue in (each.serves.get("queues") or [queue])
            for each in self.working
        )

    def state_of(self, replica: Replica) -> str:
        if replica.name not in self.live:
            return "silent"
        return "troubled" if replica.trouble else "live"

    def health(self) -> tuple[bool, str]:
        if not self.working:
            return False, _("No replica is running. Start one with manage.py runscheduler.")
        fit = Cluster(self.now, [each for each in self.working if not each.trouble])
        troubled = [each for each in self.working if each.trouble]
        if not fit.replicas:
            return False, _("No replica is working. %s") % _troubles(troubled)
        if alone := [each for each in troubled if not fit.covers(each)]:
            return False, _("Some work has no other replica to do it. %s") % _troubles(alone)
        counts = {"fit": len(fit.replicas), "live": len(self.working)}
        return True, _("Replicas working: %(fit)s of %(live)s.") % counts

    def covers(self, other: Replica) -> bool:
        """Whether the working replicas together serve every schedule, job and queue of `other`."""
        if "schedules" in other.serves:
            fires = any("schedules" in each.serves for each in self.working)
            if not fires or not self.declared.issuperset(other.serves["schedules"]):
                return False
        # A replica that lists no queues serves them all. We then ask for the queue "", which
        # matches only the replicas that also serve all queues.
        queues = other.serves.get("queues") or [""]
        return all(self.handles(n, queue) for n in other.serves.get("jobs", ()) for queue in queues)


def _troubles(replicas: list[Replica]) -> str:
    return "; ".join(f"{each.name}: {each.trouble}" for each in replicas)
