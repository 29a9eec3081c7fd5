"""The whole life of a job. Each function changes a locked row in memory; `changes.save` writes it.

    enqueue -> pending (later -> held -> ready) -> running -> done
                  ^                                  |  |
                  +--- retry, snooze, hand back, ----+  +---> dead
                       wait, lose, move, replace, replay

A relayed job passes through `published` and is claimed a second time. Any unfinished job can be
`cancelled`. The changes that are too frequent for model instances are statements of the engines:
promoting, admitting, claiming and becoming done. So is the end of a row that cannot be loaded.

The history is for people. Whatever a later step depends on has a column.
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
from ...exceptions import InvalidPayload
from ...models import Job
from ..records import Awaited, Failure, Patience, Wait, new_claim_id

MAX_EVENTS = 50
#: Repeats of these events are folded into one, so that a job which snoozes all day does not push
#: its failures out of its history.
_FOLDED = ("snoozed", "handed-back", "no-process", "not-published", "cancel-too-late")
#: After two crashes a job runs alone in its process. After two more while alone, it is dead.
RUNS_ALONE, CRASHED = 2, 4
#: A job with `rerun=False` is given this many crashes from its start until its end is stored. If it
#: gets back in line in any other way, every release then takes it for `CRASHED`.
MAY_HAVE_RUN = 100
#: A claimed job starts within this many seconds, or is handed back.
START_WITHIN = 1.0
LONGEST_WAIT_FOR_PICK_UP = timedelta(hours=6)
#: The `next_attempt_at` of a job that waits with no timeout.
NEVER = datetime(9900, 1, 1, tzinfo=UTC)


def stage_for(at: datetime, now: datetime, limit_key: str | None) -> str:
    if at > now:
        return "later"
    return "held" if limit_key else "ready"


def expiry(expires: datetime | timedelta | None, due_at: datetime) -> datetime | None:
    return due_at + expires if isinstance(expires, timedelta) else expires


def expires_of(job: Job) -> datetime | timedelta | None:
    """Return the expiry that applies to a move. A job with steps has started, and has none."""
    return None if job.checkpoints else job.options.expires


def note(job: Job, now: datetime, event: str, **details: Any) -> None:
    history = job.history
    if event in _FOLDED and history and history[-1]["event"] == event:
        details["times"] = history.pop().get("times", 1) + 1
    history.append({"at": now, "event": event, "token": job.token, **details})
    job.history_json = payloads.escaped(payloads.encode(history[-MAX_EVENTS:], "history", math.inf))


def _line_up(job: Job, now: datetime, until: datetime) -> None:
    # A new token takes the claim from whoever holds one: their writes now match nothing.
    job.token, job.claim_id = job.token + 1, None
    job.state, job.reason = "pending", ""
    job.stage = stage_for(until, now, job.limit_key)
    job.next_attempt_at = until
    job.replica = job.started_at = job.finished_at = job.waits_for = None


def end(job: Job, now: datetime, state: str, reason: str = "") -> None:
    job.token, job.just_ended = job.token + 1, True
    job.state, job.reason, job.finished_at = state, reason, now
    if job.coalesce_key is not None:
        job.key_scope = None


def _started(job: Job) -> None:
    job.expires_at = None
    if job.crashes < MAY_HAVE_RUN:
        job.crashes = 0


def time_out(job: Job, now: datetime, failure: Failure) -> None:
    """Spend one attempt for a timeout. The claim stays, since the handler may still run."""
    if job.timed_out_token != job.token:
        job.timed_out_token = job.token
        spend_attempt(job, now, failure, "timed-out")


def spend_attempt(job: Job, now: datetime, failure: Failure, event: str = "failed") -> None:
    _started(job)
    job.attempts += 1
    job.error_type, job.error_text, job.error = failure.kind, failure.message, failure.traceback
    details = {"attempt": job.attempts, "replica": job.replica, "started_at": job.started_at}
    details["class_path"] = failure.class_path
    note(job, now, event, due_at=job.next_attempt_at, traceback=failure.traceback, **details)


def retry(job: Job, now: datetime, delay: timedelta) -> None:
    job.crashes, job.setbacks = 0, None
    _line_up(job, now, now + delay)


def revise(job: Job, revision: Revision) -> None:
    """Apply a handler's changes for its retry. The caller saves what `changes.save` does not."""
    job.payload_json, job.queue, job.priority, options = revision
    job.options_json = options._replace(attempts=job.attempts + 1).encode()
    job.expires_at = expiry(options.expires, job.next_attempt_at)


def snooze(job: Job, now: datetime, delay: timedelta) -> None:
    _started(job)
    note(job, now, "snoozed", until=now + delay)
    retry(job, now, delay)


def wait(job: Job, now: datetime, wait: Wait) -> None:
    """Suspend the job until the wait's own end, or until `wake` is called."""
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
    """Return the calls that the job waits in, if any."""
    if not job.waits_for:
        return []
    if (calls := last_awaited(job)) and _summary(calls) == job.waits_for:
        return calls
    kind, _, name = job.waits_for.partition(":")  # Release 1.1 stores only this.
    return [Awaited(kind, name, events=[name] if kind == "receive" else [])]


def wake(job: Job, now: datetime) -> None:
    _line_up(job, now, now)


def hand_back(job: Job, now: datetime, *, started: bool = False) -> None:
    """Return a claim that was not used up. It spends nothing and keeps its place in line."""
    if started:
        note(job, now, "handed-back", replica=job.replica)
    held_for = (now - (job.started_at or now)).total_seconds()
    _line_up(job, now, min(now, job.next_attempt_at))
    # The job keeps the room that its limit gave it, unless a rate may have counted it as started.
    if not started and held_for < START_WITHIN / 2:
        job.stage = "ready"


def set_back(job: Job, now: datetime, failure: Failure, patience: Patience) -> bool:
    """Put back a job whose run was cut short. Returns whether that has spent an attempt.

    The first time it keeps its place in line. If the cause stays, it waits longer each time, and
    at last spends its attempts, so that it does not repeat its effects for ever.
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
    """Hand back an isolated job for which its replica could start no child process."""
    note(job, now, "no-process", replica=job.replica, why=failure.kind, traceback=failure.traceback)
    hand_back(job, now)


def defer(job: Job, now: datetime, delay: timedelta) -> None:
    """Put off a job that has to run alone, because the replica that claimed it stays busy."""
    note(job, now, "handed-back", replica=job.replica)
    _line_up(job, now, now + delay)


def refile(job: Job, now: datetime, limit_key: str) -> None:
    """Put a job under a limit that its enqueuer did not know of."""
    job.limit_key = limit_key
    _line_up(job, now, min(now, job.next_attempt_at))


def unlimit(job: Job, now: datetime) -> None:
    """Take a pending job from under a limit that the code no longer gives it."""
    job.limit_key, job.stage = None, "ready" if job.stage == "held" else job.stage


def run_alone(job: Job, now: datetime) -> None:
    """Record, before it starts, that the job runs alone. A crash is then certainly its own."""
    job.alone_token = job.token
    note(job, now, "running-alone")


def lose(job: Job, now: datetime) -> None:
    """Put back a job whose replica died. It spends no attempt, as another job may be to blame."""
    # Neither a relay's claim, which runs no handler, nor a job that timed out is a suspect: after a
    # timeout, the process is replaced on purpose.
    suspect = job.started_at is not None and job.timed_out_token != job.token
    if job.alone_token == job.token or (suspect and job.crashes < RUNS_ALONE):
        job.crashes += 1
    # A row that release 1.0 left running has no claim id, and does not say whether it started.
    if job.claim_id is None and job.started_at:
        job.expires_at = None
    note(job, now, "lost", replica=job.replica)
    _line_up(job, now, min(now, job.next_attempt_at))


def publish(job: Job, now: datetime, lease: float) -> None:
    """Mark a relayed job as sent. `next_attempt_at` then says when to give up on the message."""
    note(job, now, "published", replica=job.replica, due_at=job.next_attempt_at)
    # The wait doubles, so that workers which are only slow are not sent the job over and over.
    patience = timedelta(seconds=lease * 2 ** min((job.lost_messages or 0) + 1, 20))
    job.state, job.published_for = "published", job.next_attempt_at
    job.next_attempt_at = now + min(patience, LONGEST_WAIT_FOR_PICK_UP)


def _place_in_line(job: Job) -> datetime:
    """Return when the job's attempt was due, also while the job is published."""
    return (job.published_for or job.due_at) if job.state == "published" else job.next_attempt_at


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
    """Give up on a message that nobody picked up. It spends nothing and keeps its place in line."""
    note(job, now, "not-picked-up")
    job.lost_messages = (job.lost_messages or 0) + 1
    _line_up(job, now, min(now, _place_in_line(job)))


def note_request(job: Job, now: datetime, event: str, **details: Any) -> None:
    """Add a request to the history, with who made it and with any run that it cuts short."""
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
    job.progress_json = job.detail_json = job.setbacks = None
    _line_up(job, now, at)


def move(job: Job, now: datetime, due_at: datetime, event: str = "moved") -> None:
    note_request(job, now, event, was=job.due_at, due_at=due_at, state=job.state)
    # A limited workflow keeps its `due_at`. If 1.1 began it, that alone holds its ordered line.
    if job.finished or not (job.checkpoints and job.limit_key):
        job.due_at = due_at
    job.expires_at = expiry(expires_of(job), due_at)
    _start_over(job, now, due_at)


def hurry(job: Job, now: datetime) -> None:
    """Make a waiting or published job due now. Its `due_at` and its attempts stay."""
    note_request(job, now, "hurried", was=job.next_attempt_at)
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
    """Put a failed job back in line, with its attempts reset.

    A cancelled child keeps its expiry, and also its date unless it was in a wait.
    """
    note_request(job, now, "replayed", reason=job.reason)
    was_cancelled = job.reason == "requested"
    job.expires_at = job.expires_at if was_cancelled else None
    keeps_date = was_cancelled and not job.waits_for
    _start_over(job, now, max(now, job.next_attempt_at) if keeps_date else now)
