from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils.translation import gettext as _

from .. import payloads
from ..exceptions import InvalidPayload
from ..models import Batch, Job
from ..models.jobs import FAILED, UNFINISHED
from ..store import db
from . import words
from .jobs import containing, uuid_in


@dataclass
class Headcount:
    batch: Batch
    #: How the job stands that the batch has enqueued at its end, unless there is none.
    callback_state: str | None
    #: Counts the batch's jobs by state, leaving out those that are done or have been pruned.
    states: Counter[str] = field(default_factory=Counter)

    @property
    def callback_has_failed(self) -> bool:
        return self.callback_state in FAILED

    @property
    def state(self) -> str:
        """Return the batch's state as an operator sees it: not done, if its callback has failed."""
        return "failed" if self.callback_has_failed else str(self.batch.state)

    @property
    def unfinished(self) -> int:
        return sum(self.states[state] for state in UNFINISHED)

    @property
    def failed(self) -> int:
        """Count the dead and cancelled jobs, as recorded when the batch ended or else as of now."""
        if self.batch.dead is None or self.batch.cancelled is None:
            return self.states["dead"] + self.states["cancelled"]
        return self.batch.dead + self.batch.cancelled

    @property
    def finished(self) -> int:
        return self.batch.total - self.unfinished

    @cached_property
    def done(self) -> int:
        return self.batch.jobs.filter(state="done").count()

    @property
    def pruned(self) -> int:
        return self.batch.total - self.done - self.states.total() if self.batch.finished_at else 0

    @property
    def ending(self) -> str:
        batch = self.batch
        if batch.dead is None or batch.cancelled is None:
            return ""
        done = batch.total - self.failed
        counts = {"done": done, "dead": batch.dead, "cancelled": batch.cancelled}
        text = _("It ended with %(done)s done, %(dead)s dead and %(cancelled)s cancelled.")
        return text % {state: words.count(count) for state, count in counts.items()}

    @property
    def callback(self) -> str:
        """Say which callback the batch has enqueued, or will enqueue."""
        then, other = map(callback_name, (self.batch.then_json, self.batch.on_failure_json))
        names = {"then": then, "other": other}
        if self.batch.state == "open":
            plans = [
                then and _("If all are done, it enqueues %(then)s."),
                other and _("If any fails, it enqueues %(other)s."),
            ]
            return " ".join(filter(None, plans)) % names or _("It has no callback.")
        if not self.batch.callback_id:
            return _("It enqueued no callback.")
        if self.batch.state == "done":
            return _("It enqueued its then job, %(then)s.") % names
        return _("It enqueued its on_failure job, %(other)s.") % names


def callback_name(callback: str | None) -> str:
    try:
        return str(payloads.decode(callback)["name"]) if callback else ""
    except (InvalidPayload, LookupError, TypeError):
        return _("a job that cannot be read")


def batches(text: str = "", state: str = "") -> QuerySet[Any]:
    """Find batches, newest first. If a batch has no name, `job_name` is that of one of its jobs."""
    member = db.rows(Job).filter(batch_id=OuterRef("pk")).order_by("state").values("name")[:1]
    found = db.rows(Batch).annotate(job_name=Coalesce("name", Subquery(member))).order_by("-id")
    callback = db.rows(Job).filter(pk=OuterRef("callback_id"))
    if text:
        found = found.filter(Q(pk=id) if (id := uuid_in(text)) else containing("job_name", text))
    has_failed = Q(Exists(callback.filter(state__in=FAILED)))
    shown_as = {"failed": Q(state="failed") | has_failed, "done": Q(state="done") & ~has_failed}
    return found.filter(shown_as.get(state, Q(state=state))) if state else found


def progress(batches: Sequence[Batch]) -> list[Headcount]:
    """Count each batch's jobs by state. Done jobs, usually most of them, are skipped for speed."""
    callbacks = db.rows(Job).filter(
        pk__in=[each.callback_id for each in batches if each.callback_id]
    )
    state_of: dict[Any, str] = dict(callbacks.values_list("pk", "state"))
    found = {batch.id: Headcount(batch, state_of.get(batch.callback_id)) for batch in batches}
    not_done = Q(state__in=[*UNFINISHED, *FAILED])
    members = db.rows(Job).filter(not_done, batch_id__in=found)
    for id, state, count in members.values_list("batch_id", "state").annotate(Count("state")):
        assert id is not None
        found[id].states[state] = count
    for batch in (each for each in batches if each.joined):
        states = batch.jobs.filter(not_done).order_by().values_list("state")
        found[batch.id].states = Counter(dict(states.annotate(Count("state"))))
    return list(found.values())
