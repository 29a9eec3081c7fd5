"""Moves the end of a job's sleep or timeout, when the job is moved or told to run now."""

from collections.abc import Callable
from datetime import datetime

from ...models import InboxItem, Job, Step
from ...models.schema import Stamp
from .. import db, wakeups
from ..records import Awaited
from . import lifecycle


def present_waits(job: Job) -> list[tuple[Awaited, Step]]:
    """Return the job's unfinished sleeps and waits, each with its `Step` row."""
    newest_first = db.rows(Step).filter(job_id=job.id).order_by("-id")
    unfinished = newest_first.filter(finished_at=None).exclude(kind="begun")
    steps = {(step.name, step.use): step for step in unfinished}
    calls = lifecycle.awaited(job) or lifecycle.last_awaited(job)
    if calls and all((call.name, call.use) in steps for call in calls):
        return [(call, steps[call.name, call.use or 0]) for call in calls]
    name = (job.waits_for or "").partition(":")[2]
    # Prefer the step that `waits_for` names. Any other unfinished step may have been begun by code
    # that a deploy has since removed.
    step = unfinished.filter(name=name).first() or newest_first.first()
    if step is None or step.finished_at or step.kind in ("begun", "any"):
        return []
    return [(Awaited(step.kind, step.name, step.use, [step.name] * (step.kind == "receive")), step)]


def follow(job: Job, now: datetime, change: Callable[[Job], object], *, only_sleeps: bool) -> None:
    """Call `change` to reschedule the job, and make its sleep or timeout end at the new time.

    If it has several, this moves the one that ends first, and any that would end before that time.
    """
    present = present_waits(job) if job.checkpoints else []
    is_suspended = job.state == "pending" and job.waits_for
    change(job)
    if not present:
        return
    at = job.next_attempt_at
    ends = sorted(
        (step.until, step.pk)
        for _, step in present
        if step.until and (step.kind == "sleep" or not only_sleeps)
    )
    moved = [pk for place, (until, pk) in enumerate(ends) if place == 0 or until < at]
    db.rows(Step).filter(pk__in=moved).update(until=at)
    if is_suspended and at > now and not ends:
        # The job would only wake to wait again, and lists would show that date as its deadline.
        job.next_attempt_at = lifecycle.NEVER
    lifecycle.set_awaited(job, [call for call, _ in present])
    # An awaited event or child may have arrived already, so have housekeeping check the job again.
    names = [name for call, _ in present for name in call.events or [call.name]]
    arrived = db.rows(InboxItem).filter(job_id=job.id, name__in=names).order_by("-id")
    newest = list(arrived.values_list("pk", flat=True)[:1])
    db.rows(InboxItem).filter(pk__in=newest).update(notice_at=now, stamp=Stamp())
    wakeups.announce()
