"""Finds jobs. Queries repeat the conditions of the table's partial indexes, so as to use them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import InitVar, asdict, dataclass
from datetime import datetime
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Max, Q, QuerySet, Value
from django.db.models.functions import Lower, StrIndex
from django.db.models.lookups import Contains, Exact, GreaterThan

from ..common import values
from ..declare import registry
from ..models import Job, LimitKey, Run, Schedule
from ..models.jobs import CLAIMABLE, FINISHED, Progress
from ..store import batches, db
from ..store.jobs import key_dates, keys
from ..store.workflows import children
from .words import Tally

#: A list counts up to this many jobs, or to the end of the requested page if that is further.
LIST_CAP = 1000
DEAD_CAP = 100_000
STAGES = ("due", "held", "later")
KINDS_OF_LATER = ("retrying", "waiting")
#: The states that a job list can be filtered by. `later` also matches `retrying` and `waiting`
#: jobs, and `running` also matches `claimed` ones.
STATES = (*Job.State.values, *STAGES, *KINDS_OF_LATER, "claimed", "unfinished")
_HELD = Q(state="pending", stage="held", limit_key__isnull=False)
_HEAVY = ("payload_json", "metadata_json", "result_json", "detail_json", "history_json", "error")


def in_state(state: str) -> Q:
    if state == "claimed":
        return Q(state="running", started_at=None)
    if state == "unfinished":
        waits = [Q(state="pending", stage=each) for each in (*CLAIMABLE, "later")]
        return Q(*waits, _HELD, Q(state="running"), Q(state="published"), _connector=Q.OR)
    return Q(state=state, finished_at__isnull=False) if state in FINISHED else Q(state=state)


def waiting(stage: str, now: datetime) -> list[Q]:
    later = Q(state="pending", stage="later")
    ahead = later & Q(next_attempt_at__gt=now) & ~key_dates.AWAITS_KEY
    return {
        # A due job stays `later` until a replica marks it `ready`, so look in both stages.
        "due": [
            *(Q(state="pending", stage=e) for e in CLAIMABLE),
            later & Q(next_attempt_at__lte=now),
            later & key_dates.AWAITS_KEY,
        ],
        "held": [_HELD],
        "later": [ahead],
        "retrying": [ahead & Q(attempts__gt=0, waits_for=None)],
        "waiting": [ahead & Q(waits_for__isnull=False)],
    }[stage]


def standing(job: Job, now: datetime) -> str:
    """Return the word that a list shows for a job: its state, or a finer one such as "due"."""
    if job.state == "running" and job.started_at is None:
        return "claimed"
    if job.state != "pending":
        return str(job.state)
    if job.stage == "held":
        return "held"
    if job.next_attempt_at <= now or key_dates.fingerprint_at(job.next_attempt_at):
        return "due"
    return "waiting" if job.waits_for else "retrying" if job.attempts else "later"


def newest_finished(state: str) -> Iterator[QuerySet[Job]]:
    """Yield the jobs in this final state, newest first, as one queryset per `dedupe_seconds`.

    The index is on (state, dedupe_seconds, finished_at), so it can only sort within each value.
    """
    finished = db.rows(Job).filter(in_state(state))
    for seconds in db.distinct(finished, "dedupe_seconds"):
        yield finished.filter(dedupe_seconds=seconds).order_by("-finished_at")


def newest_counted(state: str, most: int) -> tuple[list[QuerySet[Job]], bool]:
    """Return querysets of the newest jobs in this final state, and whether any were left out.

    Each queryset is limited to about `most` jobs.
    """
    parts, capped = [], False
    for part in newest_finished(state):
        for too_old in part.values_list("finished_at", flat=True)[most : most + 1]:
            part, capped = part.filter(finished_at__gte=too_old), True
        parts.append(part.order_by())
    return parts, capped


def containing(column: str, text: str) -> Q:
    """Match the text ignoring case. On MySQL, `icontains` would depend on the collation."""
    return Q(Contains(Lower(column), Lower(Value(text))))


def uuid_in(text: str) -> UUID | None:
    try:
        return UUID(text.strip())
    except ValueError:
        return None


def named_in(text: str, but: Job) -> list[Job]:
    """Return the other jobs whose ids stand in a text, such as the job that holds this one back."""
    ids = {*map(UUID, re.findall(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", text)[:20])}
    return list(db.rows(Job).filter(pk__in=ids - {but.id}).only("name").order_by("pk"))


def run_of(job: Job) -> Run | None:
    """Return the run of a schedule that has enqueued this job, if any."""
    instant = None
    with suppress(ValueError, TypeError):  # A damaged job's options cannot be read.
        instant = job.options.scheduled_for
    if instant is None:
        return None
    # Runs have no index on their jobs, so look them up by their schedules' names.
    names = db.rows(Schedule).filter(job_name=job.name).values("name")
    return db.rows(Run).filter(name__in=names, scheduled_for=instant, job_id=job.id).first()


def progress_of(job: Job) -> Progress | None:
    try:
        return job.progress
    except (ValueError, TypeError):  # The column is damaged.
        return None


def identified(text: str) -> Q:
    """Match the job with this id, or the jobs with this dedupe, coalesce or debounce key."""
    by_key = Q(key_digest=keys.digest(values.key(text, "the id or key")))
    return by_key | Q(pk=id) if (id := uuid_in(text)) else by_key


def searched(text: str) -> Q:
    typed = text.strip()
    found = identified(text) | Q(key_digest=keys.digest(typed)) | Q(correlation_id=typed)
    return found | Q(batch_id=id) if (id := uuid_in(text)) else found


def _under_limit(key: str) -> Q:
    own = Q(limit_key=key)
    # No index has the other keys of a job, so search them only if some line may share this one.
    if db.rows(LimitKey).filter(pk=key, sharing=None).exists():
        return own
    return own | Q(GreaterThan(StrIndex("limit_keys_json", Value(json.dumps(key))), 0))


@dataclass
class Filter:
    """The filters for a job list. Creating one raises `ValueError` for a value no job can have."""

    q: str = ""
    state: str = ""
    name: str = ""
    queue: str = ""
    #: The type of the last error, or `-` for none, as with a job that crashed.
    error: str = ""
    batch: str = ""
    #: The id of a workflow, whose children are wanted.
    parent: str = ""
    limit_key: str = ""
    #: If true, a `name` that no job has matches every name that contains it.
    partly: InitVar[bool] = False

    def __post_init__(self, partly: bool) -> None:
        self._partly = partly
        for field, value in self.given.items():
            values.key(value, "the search" if field == "q" else field)
            if field not in ("q", "limit_key"):  # In keys, leading and trailing spaces matter.
                setattr(self, field, values.name(value, field))
        if self.state:
            self.state = values.choice(*STATES)(self.state, "state")
        for field, what in ("batch", "a batch"), ("parent", "a job"):
            if (id := getattr(self, field)) and not uuid_in(id):
                raise values.refuse(field, f"the id of {what}", id)

    @property
    def given(self) -> dict[str, str]:
        return {field: value for field, value in asdict(self).items() if value}

    @property
    def stages(self) -> tuple[str, ...]:
        """Return the kinds of pending job, such as "due" or "held", that `state` selects.

        The result is empty if `state` does not select pending jobs.
        """
        if self.state == "pending":
            return STAGES
        return (self.state,) if self.state in (*STAGES, *KINDS_OF_LATER) else ()

    def which(self, now: datetime) -> Q:
        which = Q(queue=self.queue) if self.queue else Q()
        if self.limit_key:
            which &= _under_limit(self.limit_key)
        if batch_id := uuid_in(self.batch):
            listed = batches.listed().filter(job_id=batch_id).values("child_id")
            which &= Q(pk__in=listed) if listed.exists() else Q(batch_id=batch_id)
        if parent_id := uuid_in(self.parent):
            which &= Q(pk__in=children.of(parent_id).values("child_id"))
        if self.name:
            which &= Q(name__in=self._names)
        if self.error:
            # Lower both sides, since on MySQL `iexact` would depend on the column's collation.
            which &= Q(Exact(Lower("error_type"), Lower(Value(self.error.strip("-")))))
        if self.q:
            which &= self._search()
        if self.stages and self.state != "pending":
            return which & Q(*waiting(self.state, now), _connector=Q.OR)
        return which & in_state(self.state) if self.state else which

    @cached_property
    def _names(self) -> list[str]:
        if not self._partly or self.name in registry.project().jobs:
            return [self.name]
        if db.rows(Job).filter(name=self.name).exists():
            return [self.name]
        # Match the distinct names in Python, which is much quicker than LOWER() on every row.
        stored = db.rows(Job).order_by().values_list("name", flat=True).distinct()
        return [name for name in stored if self.name.lower() in name.lower()]

    def _search(self) -> Q:
        exact = searched(self.q)
        # Searching by name is slow (no index), so do it only if a job in the code matches the text.
        names = [name for name in registry.project().jobs if self.q.strip().lower() in name.lower()]
        return Q(name__in=names) if names and not db.rows(Job).filter(exact).exists() else exact

    def page(self, now: datetime, start: int, size: int) -> tuple[list[Job], Tally]:
        """Return one page of the matching jobs, and a count of all matches (up to a cap).

        A list of only pending jobs has the soonest first. Any other list has the newest first.
        """
        which, most = self.which(now), max(LIST_CAP, start + size)
        parts, column = self._parts(now)
        found: list[tuple[Any, UUID]] = []
        for part in parts:
            found += part.filter(which).values_list(column, "id")[: most + 1]
        found.sort(key=itemgetter(0, 1), reverse=column != "next_attempt_at")
        ids = [id for _, id in found[start : start + size]]
        jobs = db.rows(Job).defer(*_HEAVY).in_bulk(ids)
        tally = Tally(min(len(found), most), len(found) > most)
        return [jobs[id] for id in ids if id in jobs], tally

    def _parts(self, now: datetime) -> tuple[list[QuerySet[Job]], str]:
        jobs = db.rows(Job)
        if self.stages:
            parts = [jobs.filter(each) for stage in self.stages for each in waiting(stage, now)]
            return [part.order_by("next_attempt_at", "id") for part in parts], "next_attempt_at"
        if self.state in FINISHED:
            newest = newest_finished(self.state)
            return [part.order_by("-finished_at", "-id") for part in newest], "finished_at"
        return [jobs.order_by("-id")], "id"


class DeadGroup(NamedTuple):
    name: str
    error_type: str
    tally: Tally
    last: datetime
    #: The reason for which they are dead, such as `crashed`. It stands in for a missing error.
    reason: str


def dead_groups() -> list[DeadGroup]:
    """Group the newest `DEAD_CAP` or so dead jobs by name and error, the largest group first."""
    counts: Counter[tuple[str, str]] = Counter()
    lasts: dict[tuple[str, str], datetime] = {}
    reasons: dict[tuple[str, str], str] = {}
    parts, capped = newest_counted("dead", DEAD_CAP)
    for part in parts:
        groups = part.values_list("name", "error_type").annotate(
            Count("state"), Max("finished_at"), Max("reason")
        )
        for name, error, dead, last, reason in groups:
            reasons[name, error] = reason
            counts[name, error] += dead
            lasts[name, error] = max(last, lasts.get((name, error), last))
    order = sorted(counts, key=lambda group: (counts[group], lasts[group], group), reverse=True)
    return [
        DeadGroup(*each, Tally(counts[each], capped), lasts[each], reasons[each]) for each in order
    ]
