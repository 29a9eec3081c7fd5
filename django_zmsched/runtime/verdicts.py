"""Turns the verdict on an attempt into steps of the job's lifecycle."""

import logging
from contextlib import suppress
from datetime import datetime, timedelta

from .. import enqueueing
from ..exceptions import InvalidPayload
from ..jobspec import JobSpec
from ..models import Job
from ..prepared import prepare
from ..store import changes, inserts, lifecycle
from .attempt import Attempt

logger = logging.getLogger("django_zmsched")

LONGEST_PATIENCE = timedelta(hours=6)


def apply(job: Job, attempt: Attempt, now: datetime, lease: float) -> None:
    """The row is locked, and its token is the attempt's."""
    verdict = attempt.verdict
    job.progress_json = attempt.progress_json or job.progress_json
    if job.state == "done":  # The marker committed, whatever happened after it.
        job.result_json = attempt.result_json
        return
    if job.state != "running":
        return
    if attempt.timeout_failure and not lifecycle.noted(job, "timed-out", job.token):
        lifecycle.spend_attempt(job, now, "timed-out", attempt.timeout_failure)
    if verdict is None:
        return  # The handler still runs, and keeps its claim.
    if verdict.kind == "revoked":  # Yet the token matches, so the revocation was rolled back.
        verdict = attempt.verdict = attempt.revoked_itself()
    if verdict.failure and not attempt.timeout_failure:
        lifecycle.spend_attempt(job, now, "failed", verdict.failure)

    match verdict.kind:
        case "done":
            job.dedupe_seconds = attempt.success().dedupe_seconds
            lifecycle.succeed(job, now, attempt.result_json)
        case "retry":
            lifecycle.retry(job, now, verdict.delay)
        case "snoozed":
            lifecycle.snooze(job, now, verdict.delay)
        case "dead" | "cancelled":
            fail(job, now, attempt.spec, verdict.kind, verdict.reason)
        case "deferred":
            lifecycle.defer(job, now, verdict.delay)
        case "refile":
            changes.nudge([job.limit_key], now)  # The key that it leaves has its room back.
            lifecycle.refile(job, now, verdict.reason)
        case "published":
            # Doubling, so that a fleet which is only slow is not sent the same job over and over.
            waits = 2 ** min(lifecycle.times(job, "not-picked-up") + 1, 20)
            lifecycle.publish(job, now, min(timedelta(seconds=lease * waits), LONGEST_PATIENCE))
        case "unpublished":
            seconds = min(2 ** min(lifecycle.times(job, "not-published"), 20), lease)
            lifecycle.fail_to_publish(job, now, timedelta(seconds=seconds), verdict.reason)
        case _:
            lifecycle.hand_back(job, now, started=verdict.kind != "unstarted")


def fail(job: Job, now: datetime, spec: JobSpec, state: str, reason: str) -> None:
    """End a job as dead or expired, and enqueue its `on_failure` in the same transaction."""
    lifecycle.end(job, now, state, reason)
    if reason in ("crashed", "expired"):
        fields = {"task_name": job.name, "job_id": str(job.id), "dedupe_key": job.dedupe_key}
        extra = {**fields, "correlation_id": job.correlation_id}
        logger.warning("Job %s is %s: %s", job, state, reason, extra=extra)
    if spec.on_failure is None:
        return
    follower = spec.on_failure._spec
    options = {"correlation_id": job.correlation_id or str(job.id), "queue": follower.queue}
    # Nothing here may raise, or no other result of this worker would be written.
    try:
        prepared = prepare(follower.name, follower, {"job_id": job.id}, options)
    except InvalidPayload:  # The key of its limit does not fit. The attempt will say so.
        prepared = prepare(follower.name, None, {"job_id": job.id}, options)
    prepared = enqueueing.unattended(prepared)
    with suppress(ValueError, TypeError):
        # It belongs to the failed job's tenant and trace, whatever the hooks see in this thread.
        prepared.metadata |= job.metadata
    inserts.insert(prepared)
