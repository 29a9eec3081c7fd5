"""Enqueues the jobs that a workflow has kept with `ctx.on_cancel`.

Each call is a `Step` of the kind `cleanup`, whose result is the job, or NULL for a withdrawal.
Once that job is enqueued, the step's `until` has the time.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db.models import QuerySet

from ...common.logs import logger
from ...declare import followers
from ...models import Job, Step
from .. import db, faults
from ..records import Awaited
from . import awaiting, new_rows

KIND = "cleanup"
#: The wait of a workflow that has started over. No name of a user's begins with a blank.
AWAITED = Awaited("gather", " clean-ups", 1)


class CleanUp(NamedTuple):
    """The last call of `on_cancel` under one name, if it has kept a job."""

    step: Step
    #: The name and id of that job. They are "?" and None if the step's row is damaged.
    job_name: str
    job_id: UUID | None


def _steps(ids: Sequence[UUID]) -> QuerySet[Step]:
    return db.rows(Step).filter(job_id__in=ids, kind=KIND)


def _last_calls(steps: QuerySet[Step]) -> list[Step]:
    last = {(step.job_id, step.name): step for step in steps.order_by("id")}
    return sorted((step for step in last.values() if step.result_json), key=lambda step: step.pk)


def of(ids: Sequence[UUID]) -> list[CleanUp]:
    """Return these workflows' clean-ups, enqueued or not, in the order in which they were kept."""
    found = []
    for step in (step for some in db.slices(ids) for step in _last_calls(_steps(some))):
        try:
            prepared, _ = followers.decode(step.result_json)
        except (ValueError, LookupError, TypeError):
            found.append(CleanUp(step, "?", None))
        else:
            found.append(CleanUp(step, prepared.name, prepared.id))
    return found


def standing(ids: Sequence[UUID]) -> list[CleanUp]:
    """Return the clean-ups that cancelling these workflows would enqueue."""
    return [each for each in of(ids) if not each.step.until]


def enqueue(locked: Sequence[UUID], now: datetime) -> None:
    """Enqueue these workflows' clean-ups, unless that has been done before."""
    # An ordered limit then puts them before their workflow, should that start over now.
    just_before = now - timedelta.resolution
    for some in db.slices(locked):
        # The lock is for MySQL, where a plain read may miss what committed after our first query.
        steps = [step for step in _last_calls(_steps(some).select_for_update()) if not step.until]
        for step in steps:
            step.until = now
            try:
                with db.write():
                    new_rows.store_follower(*followers.decode(step.result_json), just_before)
            except Exception as error:
                if not faults.is_bad_row(error):
                    raise
                # Raising would make the workflow one that nobody can cancel.
                step.error_type, step.error_text = type(error).__name__, faults.summary(error)
                what = "The clean-up %r of job %s cannot be enqueued: %s"
                logger.error(what, step.name, step.job_id, step.error_text)
        db.update_each(steps, ["until", "error_type", "error_text"])


def await_unfinished(id: UUID, now: datetime) -> bool:
    """Have a workflow that starts over wait for its clean-ups, which could undo its new work.

    It does not wait for one with a later date. Returns whether there is any to wait for.
    """
    ids = [each.job_id for each in of([id]) if each.job_id]
    jobs = db.rows(Job).filter(pk__in=ids, finished_at=None, due_at__lte=now)
    awaited = list(jobs.select_for_update().order_by("pk").values_list("pk", flat=True))
    awaiting.mark_existing(awaited, now)
    awaiting.link(id.hex, AWAITED, [(each.hex, False) for each in awaited])
    return bool(awaited)


def were_enqueued(ids: Sequence[UUID]) -> set[UUID]:
    """Return those of these workflows that have undone their work, and so have to start over."""
    enqueued = _steps(ids).exclude(until=None).select_for_update()
    return set(enqueued.values_list("job_id", flat=True)) if ids else set()
