"""Lets a claimed job start late, without losing its place under a rate limit or exceeding it.

A rate limit counts a claimed job as having started `START_WITHIN` seconds after its `started_at`.
While `started_at` is NULL, it counts the job as not yet started.
"""

from collections.abc import Sequence
from datetime import datetime

from ...declare.limits import Rate
from ...models import Job, LimitKey
from .. import db
from ..jobs import claims
from ..records import Claim
from . import rates


@db.transactional
def postpone(unstarted: Sequence[Claim], rate: Rate) -> None:
    """Tell the rate limit that these claimed jobs, which share a limit key, have not started yet.

    The rate then stops counting them as past starts, and reserves a start for each where it can.
    """
    jobs = [job for job in _lock(unstarted) if job.started_at]
    if jobs and (kept := _keep_room(jobs, rate)):
        db.rows(Job).filter(pk__in=[job.id for job in kept]).update(started_at=None)


@db.transactional
def confirm(claim: Claim, rate: Rate | None) -> datetime | None:
    """Record that the job starts now, and return that time.

    Returns None if the job must not start: this worker has lost it, its row is locked, it has
    expired, or the start that the rate limit reserved for it has gone to another job.
    """
    jobs = _lock([claim])
    if not jobs or (rate and not _keep_room(jobs, rate)):
        return None
    now = db.now()
    if claim.expires_at and claim.expires_at <= now:
        return None
    claims.matching(claim.key).update(started_at=now)
    return now


@db.retried
def hold_line(claim: Claim) -> None:
    """Record that this workflow has begun, so that it stays first under its ordered limit.

    An ordered limit runs jobs one at a time, by due time. Without this record, a job with an
    earlier due time could be enqueued and start while the workflow is suspended.
    """
    key = db.rows(LimitKey).filter(pk=claim.limit_key).exclude(holder_id=claim.id)
    # Check that we still own the job in a query of its own. On MySQL, an UPDATE that joined the job
    # table would lock the job's row too.
    if key.exists() and claims.matching(claim.key).exists():
        key.update(holder_id=claim.id)


def _lock(held: Sequence[Claim]) -> list[Job]:
    keys = {claim.key for claim in held}
    jobs = db.rows(Job).filter(db.still("running"), pk__in=[claim.id for claim in held])
    jobs = db.lock_available(jobs.only("token", "claim_id", "limit_key", "started_at"))
    return [job for job in jobs if claims.key_of(job) in keys]


def _keep_room(jobs: list[Job], rate: Rate) -> list[Job]:
    """Have the rate count these jobs as not yet started, and return those that may still start."""
    # Waiting for this lock while we hold the jobs' locks is safe and brief, since `admission` never
    # waits for a job's lock while it holds this one.
    row = db.rows(LimitKey).filter(pk=jobs[0].limit_key).select_for_update().first()
    if row is None:
        return jobs
    undecided = {each for each in row.admitted if isinstance(each, str)}
    if not (counted := {job.id.hex: job.started_at for job in jobs if job.id.hex not in undecided}):
        return jobs
    undecided |= rates.take_back(row, rate, counted, db.now().timestamp())
    db.update_each([row], ["admitted", "starts"])
    return [job for job in jobs if job.id.hex in undecided]
