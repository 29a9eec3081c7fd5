"""What a request about a job does to its steps and its children. The job's row is locked."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import Q, QuerySet

from ...models import InboxItem, Job, Step
from ...models.jobs import UNFINISHED
from .. import db, wakeups
from . import changes, lifecycle


def _workflows(jobs: Iterable[Job]) -> list[Job]:
    return [job for job in jobs if job.checkpoints]


def _children(links: QuerySet[InboxItem]) -> list[UUID]:
    return sorted(filter(None, links.values_list("child_id", flat=True)))


def _change(
    ids: Sequence[UUID], which: Q, change: Callable[[Job], object], now: datetime
) -> list[Job]:
    """Returns those that have steps of their own."""
    workflows = []
    for some in db.slices(ids):
        locked = list(changes.jobs().filter(which, pk__in=some).select_for_update().order_by("pk"))
        for job in locked:
            change(job)
        changes.save(locked, now)
        workflows += _workflows(locked)
    return workflows


def cancel_children(jobs: Iterable[Job], now: datetime) -> None:
    parents = _workflows(jobs)
    for parent in parents:
        owned = _children(db.rows(InboxItem).filter(job_id=parent.id, owned=True))
        parents += _change(
            owned, Q(state__in=UNFINISHED), lambda job: lifecycle.cancel(job, now), now
        )


def start_over(job: Job, now: datetime) -> None:
    cancel_children([job], now)
    forget([job.id])
    job.checkpoints = None


def forget(ids: Sequence[UUID]) -> None:
    db.rows(Step).filter(job_id__in=ids).delete()
    db.rows(InboxItem).filter(job_id__in=ids).delete()


def revive(jobs: Iterable[Job], now: datetime) -> None:
    """Forget the failure that ended each. Its own children that failed that call run again."""

    def await_again(child: Job) -> None:
        child.awaited_at = now
        if child.id in owned and child.state in ("dead", "cancelled"):
            lifecycle.replay(child, now)
            parents.extend(_workflows([child]))

    parents = _workflows(jobs)
    for parent in parents:
        steps = db.rows(Step).filter(job_id=parent.id)
        steps.filter(fatal=True, kind__in=["step", "receive"]).delete()
        calls = steps.filter(Q(fatal=True) | Q(finished_at=None), kind__in=["call", "gather"])
        for call in calls:
            failed = call.children.exclude(state="done")
            ids, owned = _children(failed), set(_children(failed.filter(owned=True)))
            _change(ids, Q(), await_again, now)
            gone = set(ids) - db.rows(Job).only("pk").in_bulk(ids).keys()  # Pruned by release 1.0.
            failed.exclude(child_id__in=gone).update(state="awaited")
        calls.update(fatal=None, finished_at=None)


def _present_wait(job: Job) -> Step | None:
    """A deploy may have dropped a wait, which then stays open for good."""
    newest_first = db.rows(Step).filter(job_id=job.id).order_by("-id")
    name = (job.waits_for or "").partition(":")[2]
    step = newest_first.filter(name=name, finished_at=None).first() or newest_first.first()
    return step if step and step.finished_at is None else None


def end_wait_at(job: Job, now: datetime, change: Callable[[Job], object]) -> None:
    """Make a change that gives the job a new time, which its present sleep or timeout gets too."""
    step = _present_wait(job) if job.checkpoints else None
    change(job)
    if step is None:
        return
    if step.until:
        db.rows(Step).filter(pk=step.pk).update(until=job.next_attempt_at)
    job.waits_for = f"{step.kind}:{step.name}"
    # What it waits for may have come already, and have woken it.
    arrived = db.rows(InboxItem).filter(job_id=job.id, name=step.name).order_by("-id")
    db.rows(InboxItem).filter(pk__in=list(arrived.values_list("pk", flat=True)[:1])).update(
        notice_at=now
    )
    wakeups.announce()
