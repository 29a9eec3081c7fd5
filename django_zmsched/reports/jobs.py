"""Finds jobs. Every index of theirs is partial, so each query spells out an index's condition."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from operator import itemgetter
from typing import Any
from uuid import UUID

from django.db.models import Count, Max, Q, QuerySet

from .. import registry, values
from ..models import Job
from ..models.jobs import UNFINISHED
from ..store import db, keys
from .words import Tally

#: A list counts this far past the start, or to the end of the page that is asked for.
LIST_CAP = 1000
STAGES = ("due", "held", "later")
_HEAVY = ("payload_json", "metadata_json", "result_json", "history_json", "error")


def in_state(state: str) -> Q:
    return Q(state=state) if state in UNFINISHED else Q(state=state, finished_at__isnull=False)


def waiting(stage: str, now: datetime) -> list[Q]:
    later = Q(state="pending", stage="later")
    return {
        # With no replica to promote them, jobs whose time has come are still marked `later`.
        "due": [Q(state="pending", stage="ready"), later & Q(next_attempt_at__lte=now)],
        "held": [Q(state="pending", stage="held", limit_key__isnull=False)],
        "later": [later & Q(next_attempt_at__gt=now)],
    }[stage]


def newest_finished(state: str) -> Iterator[QuerySet[Job]]:
    """The index keeps them in order of time within each length of dedupe."""
    finished = db.rows(Job).filter(in_state(state))
    for seconds in db.distinct(finished, "dedupe_seconds"):
        yield finished.filter(dedupe_seconds=seconds).order_by("-finished_at")


def uuid_in(text: str) -> UUID | None:
    try:
        return UUID(text.strip())
    except ValueError:
        return None


def identified(text: str) -> Q:
    """The job with this id, or those with this key."""
    by_key = Q(key_digest=keys.digest(values.key(text, "the id or key")))
    return by_key | Q(pk=id) if (id := uuid_in(text)) else by_key


def searched(text: str) -> Q:
    typed = text.strip()
    found = identified(text) | Q(key_digest=keys.digest(typed)) | Q(correlation_id=typed)
    return found | Q(batch_id=id) if (id := uuid_in(text)) else found


@dataclass(frozen=True)
class Filter:
    """Raises `ValueError` for a value that no job could have."""

    q: str = ""
    state: str = ""
    stage: str = ""
    name: str = ""
    queue: str = ""
    #: The type of the last error, or `-` for none, as with a job that crashed.
    error: str = ""
    batch: str = ""
    limit_key: str = ""

    def __post_init__(self) -> None:
        for field, value in self.given.items():
            values.key(value, field)
        if self.state:
            values.choice(*Job.State.values)(self.state, "state")
        if self.stage:
            values.choice(*STAGES)(self.stage, "stage")
        if self.batch and not uuid_in(self.batch):
            raise values.refuse("batch", "the id of a batch", self.batch)

    @property
    def given(self) -> dict[str, str]:
        return {field: value for field, value in asdict(self).items() if value}

    def which(self, now: datetime) -> Q:
        columns = {
            "name": self.name,
            "queue": self.queue,
            "batch_id": uuid_in(self.batch),
            "limit_key": self.limit_key,
        }
        which = Q(**{column: value for column, value in columns.items() if value})
        if self.error:
            which &= Q(error_type="" if self.error == "-" else self.error)
        if self.q:
            which &= self._search()
        if self.stage:
            which &= Q(*waiting(self.stage, now), _connector=Q.OR)
        return which & in_state(self.state) if self.state else which

    def _search(self) -> Q:
        exact = searched(self.q)
        # Names have no index, so the table is read only for one that the code declares.
        names = [name for name in registry.project().jobs if self.q.strip().lower() in name.lower()]
        return Q(name__in=names) if names and not db.rows(Job).filter(exact).exists() else exact

    def page(self, now: datetime, start: int, size: int) -> tuple[list[Job], Tally]:
        """Waiting jobs come soonest first, and all others newest first."""
        which, most = self.which(now), max(LIST_CAP, start + size)
        parts, column = self._parts(now)
        found: list[tuple[Any, UUID]] = []
        for part in parts:
            found += part.filter(which).values_list(column, "id")[: most + 1]
        found.sort(key=itemgetter(0, 1), reverse=column != "next_attempt_at")
        ids = [id for _, id in found[start : start + size]]
        jobs = db.rows(Job).defer(*_HEAVY).in_bulk(ids)
        return [jobs[id] for id in ids if id in jobs], Tally(
            min(len(found), most), len(found) > most
        )

    def _parts(self, now: datetime) -> tuple[list[QuerySet[Job]], str]:
        jobs = db.rows(Job)
        if self.stage or self.state == "pending":
            stages = [self.stage] if self.stage else STAGES
            parts = [jobs.filter(each) for stage in stages for each in waiting(stage, now)]
            return [part.order_by("next_attempt_at", "id") for part in parts], "next_attempt_at"
        if self.state and self.state not in UNFINISHED:
            newest = newest_finished(self.state)
            return [part.order_by("-finished_at", "-id") for part in newest], "finished_at"
        return [jobs.order_by("-id")], "id"


def dead_groups(most: int = 50) -> list[dict[str, Any]]:
    """By name and error, the most recent first."""
    groups = db.rows(Job).filter(in_state("dead")).values("name", "error_type")
    counted = groups.annotate(count=Count("*"), last=Max("finished_at")).order_by("-last")
    return [dict(group) for group in counted[:most]]
