"""The whole life of a job. Each function changes a locked row in memory; `changes.save` writes it.

    enqueue -> pending (later -> held -> ready) -> running -> done
                  ^                                  |  |
                  +--- retry, snooze, hand back, ----+  +---> dead
                       wait, lose, move, replace, replay

A job with a fair key has the stage `turn` in place of `ready`.
A job that is sent to a Celery broker passes through `published` and is claimed a second time. Any
unfinished job can be `cancelled`. The most frequent changes (becoming ready, running or done) are
bulk SQL in `store.engines` instead. So is marking a job dead when its row cannot be loaded.

A job's history is only for people to read. Whatever the code depends on has a column.
"""

import json
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from ... import payloads
from ...common import current
from ...declare.adapters import Revision
from ...declare.limits import Filing
from ...exceptions import InvalidPayload
from ...models import Job
from ..records import Awaited, Failure, Patience, Wait, new_claim_id
from . import key_dates

MAX_EVENTS = 50
#: Consecutive repeats of these events are stored as one, so that a job which snoozes all day does
#: not push its failures out of its history.
_FOLDED = ("snoozed", "handed-back", "no-process", "no-key", "not-published", "cancel-too-late")
#: After two crashes a job gets a process to itself. After two more there, it is marked dead.
RUNS_ALONE, CRASHED = 2, 4
#: While a job with `rerun=False` runs, its `crashes` is set to this. If its replica dies, the job
#: becomes pending with a count above `CRASHED`, so the next worker marks it dead instead of running
#: it again. Older releases do the same, since they check that count too.
MAY_HAVE_RUN = 100
#: A claimed job must start within this many seconds, or the worker puts it back in the queue.
START_WITHIN = 1.0
LONGEST_WAIT_FOR_PICK_UP = timedelta(hours=6)
#: The `next_attempt_at` of a job that waits with no timeout.
NEVER = datetime(9900, 1, 1, tzinfo=UTC)


def stage_for(at: datetime, now: datetime, limit_key: str | None, fair_key: str | None) -> str:
    if at > now:
        return "later"
    return "held" if limit_key else _claimable(fair_key)


def _claimable(fair_key: str | None) -> str:
    return "turn" if fair_key else "ready"


def expiry(expires: datetime | timedelta | None, due_at: datetime) -> datetime | None:
    return due_at + expires if isinstance(expires, timedelta) else expires


def expires_of(job: Job) -> datetime | timedelta | None:
    """Return the expiry to use when the job is moved. A workflow that has started has none."""
    return None if job.checkpoints else job.options.expires


def note(job: Job, now: datetime, event: str, **details: Any) -> None:
    history = job.stored_history
    if event in _FOLDED and history and history[-1]["event"] == event:
        details["times"] = history.pop().get("times", 1) + 1
    history.append({"at": now, "event": event, "token": job.token, **details})
    job.history_json = payloads.escaped(payloads.encode(history[-MAX_EVENTS:], "history", math.inf))


def _line_up(job: Job, now: datetime, until: datetime) -> None:
    # Incrementing the token ends any worker's claim: that worker's later writes match no row.
    job.token, job.claim_id = job.token + 1, None
    job.state, job.reason = "pending", ""
    job.stage = stage_for(until, now, job.limit_key, job.fair_key)
    job.next_attempt_at = until
    job.replica = job.started_at = job.finished_at = job.waits_for = job.blocked_by = None


def end(job: Job, now: datetime, state: str, reason: str = "") -> None:
    job.token, job.just_ended = job.token + 1, True
    job.state, job.reason, job.finished_at = state, reason, now
    job.awaited_at = job.awaited_at and now
    if job.coalesce_key or job.debounce_key:
        job.key_scope = None


def _started(job: Job) -> None:
    job.expires_at = None
    if job.crashes < MAY_HAVE_RUN:
        job.crashes = 0


def may_have_run(job: Job) -> bool:
    """Whether a job with `rerun=False` has begun a run whose effect nobody knows."""
    if job.reason == "crashed":
        return not CRASHED <= job.crashes < MAY_HAVE_RUN
    has_timed_out = job.timed_out_token == job.token - 1  # Ending the job has raised its token.
    is_open = not job.finished or job.reason in ("requested", "damaged") or has_timed_out
    return job.crashes >= MAY_HAVE_RUN and is_open


def time_out(job: Job, now: datetime, failure: Failure) -> None:
    """Count a timeout as a failed attempt.

    The job stays claimed, since its handler may still be running.
    """
    if job.timed_out_token != job.token:
        job.timed_out_token = job.token
        spend_attempt(job, now, failure, "timed-out")


def spend_attempt(job: Job, now: datetime, failure: Failure, event: str = "failed") -> None:
    _started(job)
    job.attempts += 1
    job.error_type, job.error_text, job.error = failure.kind, failure.message, failure.traceback
    details = {"attempt": job.attempts, "replica": job.replica, "started_at": job.started_at}
    details |= {"class_path": failure.class_path} | ({"step": failure.step} if failure.step else {})
    note(job, now, event, due_at=job.next_attempt_at, traceback=failure.traceback, **details)


def retry(job: Job, now: datetime, delay: timedelta) -> None:
    job.crashes, job.setbacks = 0, None
    _line_up(job, now, now + delay)


def revise(job: Job, revision: Revision) -> None:
    """Apply a retry's new payload, queue and options. The caller must save those columns itself."""
    job.payload_json, job.queue, job.priority, options = revision
    job.options_json = options._replace(attempts=job.attempts + 1).encode()
    job.expires_at = expiry(options.expires, job.next_attempt_at)


def snooze(job: Job, now: datetime, delay: timedelta) -> None:
    _started(job)
    note(job, now, "snoozed", until=now + delay)
    retry(job, now, delay)


def wait(job: Job, now: datetime, wait: Wait) -> None:
    """Suspend the job until `wait.until`, or until `wake` is called."""
    _started(job)
    job.crashes, job.setbacks = 0, None
    _line_up(job, now, wait.until or NEVER)
    set_awaited(job, wait.calls)


def set_awaited(job: Job, calls: Sequence[Awaited]) -> None:
    job.waits_for, job.waits_json = _summary(calls), json.dumps(calls)


def _summary(calls: Sequence[Awaited]) -> str:
    return f"{calls[0].kind if len(calls) == 1 else 'any'}:{calls[0].name}"


def last_awaited(job: Job) -> list[Awaited]:
    return [Awaited(*each) for each in json.loads(job.waits_json or "[]")]


def awaited(job: Job) -> list[Awaited]:
    """Return the sleeps and waits in which the job is now suspended, if any."""
    if not job.waits_for:
        return []
    if (calls := last_awaited(job)) and _summary(calls) == job.waits_for:
        return calls
    kind, _, name = job.waits_for.partition(":")  # Release 1.1 stores no `waits_json`.
    return [Awaited(kind, name, events=[name] if kind == "receive" else [])]


def wake(job: Job, now: datetime) -> None:
    _line_up(job, now, now)


def hand_back(job: Job, now: datetime, *, started: bool = False) -> None:
    """Make a claimed job pending again, with no attempt spent and its place in the queue kept."""
    if started:
        note(job, now, "handed-back", replica=job.replica)
    held_for = (now - (job.started_at or now)).total_seconds()
    _line_up(job, now, min(now, job.next_attempt_at))
    # The job's limit has already let it through, so it need not wait for the limit again. But if it
    # started, or was claimed a while ago, a rate limit may have counted that as a start, and must
    # let it through anew.
    if not started and held_for < START_WITHIN / 2:
        job.stage = _claimable(job.fair_key)


def set_back(job: Job, now: datetime, failure: Failure, patience: Patience) -> bool:
    """Requeue a job whose run was cut short, and return whether that cost it an attempt.

    The first time, the job keeps its place in the queue. After that it waits longer each time.
    After `patience.free` times in a row, each further one costs an attempt, so that the job does
    not repeat its side effects for ever.
    """
    job.setbacks = count = (job.setbacks or 0) + 1
    if spent := count > patience.free:
        spend_attempt(job, now, failure)
    else:
        note(job, now, "handed-back", replica=job.replica, why=failure.message)
    seconds = min(patience.first_delay * 2 ** min(count - 2, 20), 60) * random.uniform(0.75, 1.25)
    at = now + timedelta(seconds=seconds) if count > 1 else min(now, job.next_attempt_at)
    _line_up(job, now, at)
    return spent


def lack_process(job: Job, now: datetime, failure: Failure) -> None:
    """Requeue an isolated job for which its replica could start no child process."""
    note(job, now, "no-process", replica=job.replica, why=failure.kind, traceback=failure.traceback)
    hand_back(job, now)


def defer(job: Job, now: datetime, delay: timedelta) -> None:
    """Postpone a job that needs a process to itself, because its replica is busy with others."""
    note(job, now, "handed-back", replica=job.replica)
    _line_up(job, now, now + delay)


def await_key(job: Job, now: datetime, fingerprint: str) -> None:
    """Set aside a job that its replica cannot decrypt, until `wake_in_place`. It spends nothing."""
    note(job, now, "no-key", replica=job.replica, key=fingerprint)
    if job.crashes >= MAY_HAVE_RUN:  # A workflow has stopped between two steps, as at any wait.
        job.crashes = 0
    job.published_for = job.next_attempt_at
    _line_up(job, now, key_dates.of(fingerprint))


def wake_in_place(job: Job, now: datetime) -> None:
    _line_up(job, now, min(now, _place_in_line(job)))


def refile(job: Job, now: datetime, filing: Filing) -> None:
    """Requeue a job under the limit keys that the worker's code computes for it.

    The code that enqueued the job stored other keys, or none.
    """
    job.limit_key, job.limit_keys_json = filing
    _line_up(job, now, min(now, job.next_attempt_at))


def split(job: Job, now: datetime, among: int, delay: timedelta, cause: Failure | None) -> None:
    """Requeue an item whose call failed, for a set of half the size. It spends no attempt."""
    _started(job)
    job.bulk_size = math.ceil(among / 2)
    if cause:
        job.error_type, job.error_text, job.error = cause.kind, cause.message, cause.traceback
    note(job, now, "split", among=among, replica=job.replica, why=cause and cause.kind)
    _line_up(job, now, now + delay if cause else min(now, job.next_attempt_at))


def regroup(job: Job, now: datetime, group: str | None, expires_at: datetime | None) -> None:
    """Requeue an item under the group that the worker's code computes for it.

    It gets back its expiry, which was cleared as the call began that it was left out of.
    """
    job.bulk_group, job.expires_at = group, expires_at
    _line_up(job, now, min(now, job.next_attempt_at))


def unlimit(job: Job, now: datetime) -> None:
    """Remove a pending job's limits, since the code has changed them. A debounce key's stays."""
    debounce = Filing(job.limit_key, job.limit_keys_json).debounce
    job.limit_key, job.limit_keys_json, job.blocked_by = debounce, None, None
    if job.stage == "held" and not debounce:
        job.stage = _claimable(job.fair_key)


def run_alone(job: Job, now: datetime) -> None:
    """Record that the job has its process to itself, so that a crash can be blamed on it."""
    job.alone_token = job.token
    note(job, now, "running-alone")


def lose(job: Job, now: datetime) -> None:
    """Put back a job whose replica died. It spends no attempt, as another job may be to blame."""
    # The job is not blamed for the crash if it was only being sent to a broker (no `started_at`),
    # or if it had timed out, since the process is then replaced on purpose.
    suspect = job.started_at is not None and job.timed_out_token != job.token
    if job.alone_token == job.token or (suspect and job.crashes < RUNS_ALONE):
        job.crashes += 1
    # Release 1.0, whose claims have no id, did not clear the expiry when a handler began. Assume
    # that the job did start, so that it cannot expire now.
    if job.claim_id is None and job.started_at:
        job.expires_at = None
    note(job, now, "lost", replica=job.replica)
    _line_up(job, now, min(now, job.next_attempt_at))


def publish(job: Job, now: datetime, lease: float) -> None:
    """Mark a job as sent to the broker.

    `next_attempt_at` becomes the time to send it again, if no worker has picked it up by then.
    """
    note(job, now, "published", replica=job.replica, due_at=job.next_attempt_at)
    # The wait doubles with each lost message, so that slow workers are not flooded with copies.
    patience = timedelta(seconds=lease * 2 ** min((job.lost_messages or 0) + 1, 20))
    job.state, job.published_for = "published", job.next_attempt_at
    job.next_attempt_at = now + min(patience, LONGEST_WAIT_FOR_PICK_UP)


def _place_in_line(job: Job) -> datetime:
    """Return when the job's attempt was due, even if `next_attempt_at` holds something else."""
    is_elsewhere = job.state == "published" or key_dates.fingerprint_at(job.next_attempt_at)
    return (job.published_for or job.due_at) if is_elsewhere else job.next_attempt_at


def pick_up(job: Job, now: datetime, replica: str) -> None:
    job.token, job.claim_id = job.token + 1, new_claim_id()
    job.next_attempt_at = _place_in_line(job)
    job.state, job.replica, job.started_at = "running", replica, now


def fail_to_publish(job: Job, now: datetime, lease: float, error: str) -> None:
    note(job, now, "not-published", error=error)
    failures = job.failed_publishes or 0
    job.failed_publishes = failures + 1
    _line_up(job, now, now + timedelta(seconds=min(2 ** min(failures, 20), lease)))


def recall(job: Job, now: datetime) -> None:
    """Requeue a job that was sent to the broker and never picked up. No attempt is spent."""
    note(job, now, "not-picked-up")
    job.lost_messages = (job.lost_messages or 0) + 1
    _line_up(job, now, min(now, _place_in_line(job)))


def note_request(job: Job, now: datetime, event: str, **details: Any) -> None:
    """Add an event that someone requested, such as a cancel or a move, to the job's history.

    The entry says who asked for it and, if the job is running, describes the interrupted run.
    """
    if job.state == "running" and job.started_at:
        lag = job.started_at - job.next_attempt_at
        details["run"] = {"started_at": job.started_at, "replica": job.replica, "lag": lag}
        with suppress(InvalidPayload, TypeError):
            details["run"]["progress"] = job.progress and [*job.progress]
    note(job, now, event, by=current.actor.get(), **details)


def _revoke(job: Job) -> None:
    if job.state == "running":
        job.revoked_claim_id = job.claim_id


def _start_over(job: Job, now: datetime, at: datetime) -> None:
    _revoke(job)
    job.attempts = job.crashes = 0
    job.progress_json = job.detail_json = job.setbacks = job.bulk_size = None
    _line_up(job, now, at)


def move(job: Job, now: datetime, due_at: datetime, event: str = "moved") -> None:
    # A job that has run waits for another date than its `due_at`, such as the end of its sleep.
    dates = {"was": _place_in_line(job), "was_due_at": job.due_at, "due_at": due_at}
    note_request(job, now, event, state=job.state, **dates)
    # A started workflow with a limit keeps its `due_at`. An ordered limit runs jobs in order of
    # `due_at`, so a later one could let another job overtake the workflow. `LimitKey.holder_id`
    # prevents that too, but is not set for a workflow that began under release 1.1.
    if job.finished or not (job.checkpoints and job.limit_key):
        job.due_at = due_at
    job.expires_at = expiry(expires_of(job), due_at)
    _start_over(job, now, due_at)


def postpone(job: Job, now: datetime, due_at: datetime, *, is_refiled: bool) -> None:
    """Give a debounced job its new date. One that is due, and stays so, keeps its place."""
    if is_refiled or job.stage == "later" or due_at > now:
        job.due_at = job.next_attempt_at = due_at
        job.stage, job.blocked_by = stage_for(due_at, now, job.limit_key, job.fair_key), None
    job.expires_at = expiry(job.options.expires, max(job.due_at, now))


def hurry(job: Job, now: datetime) -> None:
    """Make a job due now, if it is pending or was sent to a broker and not yet picked up.

    Its count of attempts does not change, and nor does its `due_at` unless it is debounced.
    """
    note_request(job, now, "hurried", was=job.next_attempt_at)
    if job.debounce_key:  # The key's jobs run in the order of `due_at`, and none may overtake it.
        job.due_at = min(job.due_at, now)
    _line_up(job, now, now)


def cancel(job: Job, now: datetime) -> None:
    note_request(job, now, "cancelled", state=job.state)
    _revoke(job)
    job.next_attempt_at = _place_in_line(job)
    end(job, now, "cancelled", "requested")


def orphan(job: Job, now: datetime) -> None:
    """Cancel a child that its parent no longer wants. Another workflow or a batch may revive it."""
    cancel(job, now)
    job.orphaned_token = job.token


def is_orphan(job: Job) -> bool:
    return job.orphaned_token == job.token


def replay(job: Job, now: datetime) -> None:
    """Make a failed job pending again, with its attempts reset.

    A job that was cancelled on request, such as a child cancelled with its parent, keeps its
    expiry. It also keeps its due time, unless it was cancelled during a sleep or a wait. Any other
    job loses its expiry and is due now.
    """
    note_request(job, now, "replayed", reason=job.reason)
    was_cancelled = job.reason == "requested"
    job.expires_at = job.expires_at if was_cancelled else None
    keeps_date = was_cancelled and not job.waits_for
    _start_over(job, now, max(now, job.next_attempt_at) if keeps_date else now)
