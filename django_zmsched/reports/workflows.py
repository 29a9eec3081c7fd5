from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from django.db.models import Count
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import InboxItem, Job, Step
from ..store import db
from ..store.jobs import lifecycle
from ..store.records import Awaited
from ..store.workflows import children, inbox
from . import words

#: A report shows the newest `STEPS` steps, and the first `FEW` children, parents and events.
STEPS, FEW = 200, 20
_RECEIVES = ("receive", "any")


@dataclass
class Flow:
    steps: list[tuple[Step, str]] = field(default_factory=list)
    earlier_steps: int = 0
    #: The workflow's child jobs, with those that are not done listed first.
    children: list[Job] = field(default_factory=list)
    other_children: int = 0
    parents: list[Job] = field(default_factory=list)
    #: These events have been sent to the job, which has not yet received them.
    events: list[InboxItem] = field(default_factory=list)
    other_events: int = 0


def read(job: Job) -> Flow:
    events = inbox.unreceived(job.id).order_by("id")
    links = db.rows(InboxItem).filter(child_id=job.id).exclude(name="").order_by("-owned", "id")
    flow = Flow(parents=_jobs([*links.values_list("job_id", flat=True)[:FEW]]))
    flow.events, flow.other_events = list(events[:FEW]), events[FEW:].count()
    if not job.checkpoints:
        return flow
    states: dict[tuple[str, int | None], Counter[str]] = defaultdict(Counter)
    by_step = children.of(job.id).values_list("name", "use", "state")
    for name, use, state, count in by_step.annotate(Count("pk")):
        states[name, use][state] = count
    steps = db.rows(Step).filter(job_id=job.id).order_by("-id")
    shown = reversed([*steps[:STEPS]])
    flow.steps = [(each, _status(each, states[each.name, each.use])) for each in shown]
    flow.earlier_steps = steps[STEPS:].count()
    ids = children.of(job.id).order_by("id").values_list("child_id", flat=True)
    flow.children = _jobs([*ids.exclude(state="done")[:FEW], *ids.filter(state="done")[:FEW]][:FEW])
    flow.other_children = max(0, sum(each.total() for each in states.values()) - FEW)
    return flow


def _jobs(ids: list[UUID | None]) -> list[Job]:
    found = db.rows(Job).defer("payload_json", "result_json", "history_json").in_bulk(ids)
    return [found[id] for id in dict.fromkeys(ids) if id in found]


def _status(step: Step, states: Counter[str]) -> str:
    if states:
        labels = {**dict(Job.State.choices), "awaited": _("unfinished")}
        return ", ".join(f"{words.count(n)} {labels[state]}" for state, n in states.most_common())
    if step.kind == "begun":
        return _("has not finished")
    if step.finished_at is None:
        return _("until %s") % words.stamp(step.until) if step.until else _("with no timeout")
    if step.error_type:
        return _("timed out") if step.kind in _RECEIVES else _("raised %s") % step.error_type
    took = words.span(step.finished_at - step.started_at)
    return (_("received after %s") if step.kind in _RECEIVES else _("took %s")) % took


def awaited_events(job: Job) -> list[str]:
    return list(dict.fromkeys(name for call in lifecycle.awaited(job) for name in call.events))


def _explain_any(job: Job, now: datetime) -> str:
    def described(call: Awaited) -> list[str]:
        if call.is_for_children:
            return [_("the children of “%s”") % call.name]
        events = [_("the event “%s”") % name for name in call.events]
        return events or [_("the end of the sleep “%s”") % call.name]

    things = [each for call in lifecycle.awaited(job) for each in described(call)]
    what, at = ", ".join([*things[:FEW], *["…"] * (len(things) > FEW)]), job.next_attempt_at
    if at == lifecycle.NEVER:
        return _("Waiting, with no timeout, for the first of: %s.") % what
    text = _("Waiting for the first of: %(what)s. It goes on by %(at)s, which is %(in)s.")
    return text % {"what": what, "at": words.stamp(at), "in": words.relative(at, now)}


def explain_wait(job: Job, now: datetime) -> str:
    kind, _colon, name = (job.waits_for or "").partition(":")
    at = job.next_attempt_at
    if kind == "any":
        return _explain_any(job, now)
    if kind == "receive" and at == lifecycle.NEVER:
        return _("Waiting for the event “%s”, with no timeout.") % name
    facts = {"name": name, "at": words.stamp(at), "in": words.relative(at, now)}
    if kind == "sleep":
        return _("Sleeping in “%(name)s” until %(at)s, which is %(in)s.") % facts
    if kind == "receive":
        return _("Waiting for the event “%(name)s” until %(at)s, which is %(in)s.") % facts
    left = inbox.awaited(job.id).filter(name=name).count()
    text = ngettext(
        "Waiting in “%(name)s” for %(left)s child to finish.",
        "Waiting in “%(name)s” for %(left)s children to finish.",
        left,
    )
    return text % {**facts, "left": words.count(left)}
