"""Lets a claimed job start late, without losing its place under a rate limit or exceeding it.

A rate limit counts a claimed job as having started `START_WITHIN` seconds after its `started_at`.
While `started_at` is NULL, it counts the job as not yet started.
"""

from collections.abc import Sequence
from datetime import datetime

from ...models import Job, LimitKey
from .. import db
from ..jobs import claims
from ..records import Claim
from . import rates


@db.retried
def postpone(unstarted: Sequence[Claim]) -> None:
    """Tell rate limits that these claimed jobs, which are of one line, have not started yet.

    The rates then stop counting them as past starts, and reserve a start for each where they can.
    """
    if rated := _rated(unstarted[0]):
        with db.write():
            jobs = [job for job in _lock(unstarted) if job.started_at]
            if kept := _keep_room(jobs, rated):
                db.rows(Job).filter(pk__in=[job.id for job in kept]).update(started_at=None)


@db.transactional
def confirm(claim: Claim) -> datetime | None:
    """Record that the job starts now, and return that time.

    Returns None if the job must not start: this worker has lost it, its row is locked, it has
    expired, or the start that a rate limit reserved for it has gone to another job.
    """
    if not _keep_room(_lock([claim]), _rated(claim)):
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


def _rated(claim: Claim) -> list[str]:
    """Return the job's limit keys that have a rate, which may be the code's or a key's own."""
    if not claim.limit_key:
        return []
    rows = db.rows(LimitKey).filter(pk__in=claim.filing.keys).only("policy", "resized")
    return [row.key for row in rows if row.applied.rate]


def _keep_room(jobs: list[Job], keys: list[str]) -> list[Job]:
    """Have the rates count these jobs as not yet started, and return those that may still start."""
    # Waiting for these locks while we hold the jobs' locks is safe and brief, since `admission`
    # never waits for a job's lock or a key's while it holds one of these.
    rows = db.rows(LimitKey).filter(pk__in=keys if jobs else []).select_for_update().order_by("pk")
    for row in rows:
        undecided = {each for each in row.admitted if isinstance(each, str)}
        counted = {job.id.hex: job.started_at for job in jobs if job.id.hex not in undecided}
        if counted and (rate := row.applied.rate):
            undecided |= rates.take_back(row, rate, counted, db.now().timestamp())
            db.update_each([row], ["admitted", "starts"])
            jobs = [job for job in jobs if job.id.hex in undecided]
    return jobs
