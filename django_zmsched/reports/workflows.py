from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Count
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..models import InboxItem, Job, Step
from ..store import db
from ..store.jobs import cleanups, lifecycle
from ..store.jobs.cleanups import CleanUp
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
    #: The workflow's child jobs, the dead ones first and the done ones last.
    children: list[Job] = field(default_factory=list)
    other_children: int = 0
    parents: list[Job] = field(default_factory=list)
    #: These events have been sent to the job, which has not yet received them.
    events: list[InboxItem] = field(default_factory=list)
    other_events: int = 0
    #: The clean-ups that have not been withdrawn, each with how it stands.
    cleanups: list[tuple[CleanUp, str]] = field(default_factory=list)


def read(job: Job) -> Flow:
    events = inbox.unreceived(job.id).order_by("id")
    links = db.rows(InboxItem).filter(child_id=job.id).exclude(name="").order_by("-owned", "id")
    flow = Flow(parents=_jobs([*links.values_list("job_id", flat=True)[:FEW]]))
    flow.events, flow.other_events = list(events[:FEW]), events[FEW:].count()
    failure = _last_failure_in_a_step(job)
    if not (job.checkpoints or failure or job.waits_for):
        return flow
    states: dict[tuple[str, int | None], Counter[str]] = defaultdict(Counter)
    by_step = children.of(job.id).values_list("name", "use", "state")
    for name, use, state, count in by_step.annotate(Count("pk")):
        states[name, use][state] = count
    steps = db.rows(Step).filter(job_id=job.id).order_by("-id")
    shown = reversed([*steps[:STEPS]])
    flow.steps = [(each, _status(each, states[each.name, each.use])) for each in shown]
    flow.earlier_steps = steps[STEPS:].count()
    flow.cleanups = [(each, _fate(each, job)) for each in cleanups.of([job.id])[-STEPS:]]
    if failure:
        _add_failed_step(flow, job, failure)
    ids = children.of(job.id).order_by("id").values_list("child_id", flat=True)
    counts = sum(states.values(), Counter())
    order = [state for state in ("dead", "cancelled", "awaited", "done") if counts[state]]
    flow.children = _jobs([id for state in order for id in ids.filter(state=state)[:FEW]][:FEW])
    flow.other_children = max(0, counts.total() - FEW)
    return flow


def _fate(cleanup: CleanUp, job: Job) -> str:
    if cleanup.step.error_type:
        return _("could not be enqueued, because of %s") % str(cleanup.step.error_type)
    if cleanup.step.until:
        return _("was enqueued at %s") % words.stamp(cleanup.step.until)
    if job.state == "dead":
        return _("is kept, since the job may be replayed")
    if job.finished:
        return _("was not enqueued")
    return _("is enqueued if the job is cancelled or starts over")


def _last_failure_in_a_step(job: Job) -> dict[str, Any] | None:
    """Return the history's entry for the job's last failed attempt, if a step has failed it."""
    ends = [each for each in job.history if "attempt" in each or each["event"] == "replaced"]
    return ends[-1] if ends and "step" in ends[-1] and job.state != "done" else None


def _add_failed_step(flow: Flow, job: Job, failure: dict[str, Any]) -> None:
    """List a step that has failed. It has a row only if it ran beside others, or has run again."""
    status = _("timed out") if failure["event"] == "timed-out" else _("raised %s") % job.error_type
    names = failure["step"], failure["step"].rpartition(" #")[0]  # Its label may end in its use.
    alike = db.rows(Step).filter(job_id=job.id, name__in=names).defer("result_json")
    stored = next((step for step in alike.iterator() if str(step) == failure["step"]), None)
    if stored and stored.finished_at:
        return
    step = stored or Step(name=failure["step"], use=1, kind="step")
    step.error_type, step.error_text = job.error_type, job.error_message
    flow.steps = [*(each for each in flow.steps if each[0] != step), (step, status)]


def began_at(job: Job) -> datetime | None:
    """Return when a workflow began its first step or wait, or None for any other job."""
    starts = db.rows(Step).filter(job_id=job.id).values_list("started_at", flat=True)
    return starts.order_by("started_at").first() if job.checkpoints else None


def first_ends(jobs: Sequence[Job]) -> dict[UUID, Step]:
    """Map each suspended job to its sleep or timeout that ends first. One with none is left out."""
    calls = {(job.id, call.name, call.use) for job in jobs for call in awaited(job)}
    steps = db.rows(Step).filter(job_id__in=[job.id for job in jobs], finished_at=None)
    return {
        step.job_id: step
        for step in steps.exclude(until=None).order_by("-until")
        # Release 1.1 stored no `use` for the wait that a job is in.
        if calls & {(step.job_id, step.name, use) for use in (step.use, None)}
    }


def _jobs(ids: list[UUID | None]) -> list[Job]:
    found = db.rows(Job).defer("payload_json", "result_json", "history_json").in_bulk(ids)
    return [found[id] for id in dict.fromkeys(ids) if id in found]


def _status(step: Step, states: Counter[str]) -> str:
    if states:
        labels = {**dict(Job.State.choices), "awaited": _("unfinished")}
        return ", ".join(f"{words.count(n)} {labels[state]}" for state, n in states.most_common())
    if step.kind == cleanups.KIND:
        return _("kept a clean-up") if step.result_json else _("withdrew the clean-up")
    if step.kind == "begun":
        return _("has not finished")
    if step.finished_at is None:
        return _("until %s") % words.stamp(step.until) if step.until else _("with no timeout")
    if step.error_type:
        return _("timed out") if step.kind in _RECEIVES else _("raised %s") % step.error_type
    took = words.span(step.finished_at - step.started_at)
    return (_("received after %s") if step.kind in _RECEIVES else _("took %s")) % took


def awaited(job: Job) -> list[Awaited]:
    """Return the waits in which the job is suspended. None is known if their column is damaged."""
    try:
        return lifecycle.awaited(job)
    except (ValueError, TypeError):
        return []


def open_receives(job: Job) -> list[str]:
    """Return the ids of the steps in which the job has begun to wait for an event."""
    steps = db.rows(Step).filter(job_id=job.id, kind__in=_RECEIVES, finished_at=None)
    return [*map(str, steps.order_by("id").values_list("pk", flat=True))]


def awaited_events(job: Job) -> list[str]:
    return list(dict.fromkeys(name for call in awaited(job) for name in call.events))


def kept_for_later(job: Job, event: str) -> str:
    """If the job waits for other events than the one that was sent, say so."""
    if not (wanted := awaited_events(job)) or event in wanted:
        return ""
    names = _(" or ").join(map(repr, wanted[:FEW]))
    return _("It waits for %s, so this one is kept for later.") % names


def _explain_any(job: Job, at: datetime | None, now: datetime) -> str:
    def described(call: Awaited) -> list[str]:
        if call.is_for_children:
            return [_("the children of “%s”") % call.name]
        events = [_("the event “%s”") % name for name in call.events]
        return events or [_("the end of the sleep “%s”") % call.name]

    things = [each for call in awaited(job) for each in described(call)]
    what = ", ".join(things if len(things) <= FEW else [*things[:FEW], "…"])
    if at is None:
        return _("Waiting, with no timeout, for the first of: %s.") % what
    text = _("Waiting for the first of: %(what)s. It goes on by %(at)s, which is %(in)s.")
    return text % {"what": what, "at": words.stamp(at), "in": words.relative(at, now)}


def explain_wait(job: Job, now: datetime) -> str:
    kind, _colon, name = (job.waits_for or "").partition(":")
    # Under release 1.1, a move set `next_attempt_at` even for a wait that has no end.
    end = first_ends([job]).get(job.id)
    at = end.until if end else job.next_attempt_at if kind == "sleep" else None
    facts = {"name": name, "at": at and words.stamp(at), "in": at and words.relative(at, now)}
    if name == cleanups.AWAITED.name:
        return _("It has started over, and begins once its clean-ups have finished.")
    if kind == "any":
        return _explain_any(job, at, now)
    if kind == "sleep":
        return _("Sleeping in “%(name)s” until %(at)s, which is %(in)s.") % facts
    if kind == "receive" and at is None:
        return _("Waiting for the event “%s”, with no timeout.") % name
    if kind == "receive":
        return _("Waiting for the event “%(name)s” until %(at)s, which is %(in)s.") % facts
    left = inbox.awaited(job.id).filter(name=name).count()
    text = ngettext(
        "Waiting in “%(name)s” for %(left)s child to finish.",
        "Waiting in “%(name)s” for %(left)s children to finish.",
        left,
    )
    return text % {**facts, "left": words.count(left)}
