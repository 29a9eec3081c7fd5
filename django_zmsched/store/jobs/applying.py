"""Writes the outcomes of attempts to the jobs' rows. A row that fails does not stop the others."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import assert_never

from ... import encryption
from ...common import values
from ...common.logs import log_job
from ...declare.adapters import Revision
from ...declare.jobspec import JobSpec
from ...declare.results import NEVER_RETURNED, PENDING, missing, unstorable
from ...models import Job
from .. import db, encrypting, faults, requests
from .. import transitions as to
from ..limits import starts
from ..records import LOST_COMMIT, PASSING, Call, Claim, ClaimKey, Failure, Wait
from ..transitions import DONE, Fate, Transition
from ..workflows import checkpoints, children, inbox
from . import cascade, claims, cleanups, damage, inserts, lifecycle, results

#: Two outcomes that no worker reports, since only the store can detect them: the database has lost
#: a commit, so the job runs again; or the row cannot be written, so the job is dead.
FORGOTTEN, DAMAGED = to.SetBack(LOST_COMMIT, PASSING), to.Dead("damaged")


@dataclass
class Receipt:
    """Tells the worker which jobs' outcomes were not stored as it had asked."""

    #: The worker must send the outcomes of these jobs again. For those in `locked`, another
    #: transaction had locked the row. For those in `refused`, every write to the row failed.
    locked: set[ClaimKey] = field(default_factory=set)
    refused: dict[ClaimKey, Exception] = field(default_factory=dict)
    #: Jobs for which another outcome was stored than the one that the worker sent: `FORGOTTEN`, so
    #: the job runs again, or `DAMAGED`, so it is dead.
    instead: dict[ClaimKey, Fate] = field(default_factory=dict)
    #: Jobs whose handlers were told that the worker had lost the job, when in fact it had not.
    not_lost: set[ClaimKey] = field(default_factory=set)


def apply(transitions: Sequence[Transition], lease: float) -> Receipt:
    """Store the outcomes of jobs that the worker still owns. Only a database outage raises."""
    # Calling it again with the same outcomes is safe.
    receipt = Receipt()
    store = partial(_store, lease=lease, receipt=receipt)

    def store_or_simplify(transition: Transition) -> None:
        for _, error in faults.isolate([transition], store):
            store([_without_refused_text(transition, error)])
            if transition.result_json:
                what = f"is done, with no result kept: {faults.summary(error)}"
                log_job(logging.WARNING, transition.claim, what)

    for transition, error in faults.isolate(encrypting.transitions(transitions), store):
        key, again = transition.claim.key, partial(store_or_simplify, transition)
        step = f"stored as {type(transition.fate).__name__.lower()}"
        match damage.set_aside(claims.matching(key), key[0], step, error, again):
            case "stuck":
                receipt.refused[key] = error
            case "dead":
                receipt.instead[key] = DAMAGED
    return receipt


def _without_refused_text(transition: Transition, error: Exception) -> Transition:
    """Drop the result and reduce the error to ASCII, in case the database refused their text."""
    if failure := transition.failure:
        failure = _in_ascii(failure)
    if isinstance(fate := transition.fate, to.Split) and fate.cause:
        transition = replace(transition, fate=replace(fate, cause=_in_ascii(fate.cause)))
    why = unstorable(f"the database raised {type(error).__name__}")
    return replace(transition, result_json=transition.result_json and missing(why), failure=failure)


def _in_ascii(failure: Failure) -> Failure:
    failure = Failure(*map(values.ascii_only, failure))
    return failure._replace(kind=failure.kind[:200])


def _store(transitions: Sequence[Transition], lease: float, receipt: Receipt) -> None:
    done = [each for each in transitions if each.fate is DONE]
    others = [each for each in transitions if each.fate is not DONE and _has_news(each)]
    _keep_turns(others)
    # One run may report twice: when it times out, and again when its handler ends.
    by_claim: dict[ClaimKey, list[Transition]] = defaultdict(list)
    for each in (*others, *results.complete(done)):
        by_claim[each.claim.key].append(each)

    def apply_to(job: Job, now: datetime) -> None:
        for each in by_claim[key := claims.key_of(job)]:
            if claims.key_of(job) == key:
                _apply(job, now, each, lease, receipt)

    for some in db.slices(list(by_claim)):
        receipt.locked |= claims.change(set(some), apply_to)


def _has_news(transition: Transition) -> bool:
    return not (isinstance(transition.fate, to.Marked) and transition.fate.is_complete)


def _keep_turns(transitions: Sequence[Transition]) -> None:
    """Tell rate limits which claimed jobs never started, so that those do not count as starts."""
    unstarted: dict[str, list[Claim]] = defaultdict(list)
    for each in transitions:
        if each.claim.limit_key and isinstance(each.fate, to.HandedBack | to.LacksKey):
            unstarted[each.claim.limit_key].append(each.claim)
    for held in unstarted.values():
        for some in db.slices(held):
            # An error here probably means that the `LimitKey` row is damaged. It can be ignored,
            # since `limits.admission` repairs such rows.
            with faults.suppress_unless_outage():
                starts.postpone(some)


def _apply(job: Job, now: datetime, transition: Transition, lease: float, receipt: Receipt) -> None:
    """Apply an outcome to one job, whose row is locked and which the worker still owns."""
    key = transition.claim.key
    if job.state == "done":
        _add_to_marked(job, now, transition)
    elif job.state == "running":
        if _is_forgotten(job, transition):
            receipt.instead[key] = FORGOTTEN
            transition = Transition(transition.claim, transition.spec, FORGOTTEN)
        elif transition.fate is DONE:
            # The bulk UPDATE for successful jobs skipped this row, because it was locked then. Have
            # the worker send the outcome again.
            receipt.locked.add(key)
        elif transition.lost_claim:
            receipt.not_lost.add(key)
        _record_attempt(job, now, transition)
        _move_on(job, now, transition, lease)


def _is_forgotten(job: Job, transition: Transition) -> bool:
    """Whether the row and the worker disagree on what was committed, as after a failover."""
    if isinstance(transition.fate, to.Overdue):  # Its handler still runs, and may be saving a step.
        return False
    return isinstance(transition.fate, to.Marked) or job.checkpoints != transition.claim.checkpoints


def _add_to_marked(job: Job, now: datetime, transition: Transition) -> None:
    """Store what the handler returned, for a job that `mark_done()` has already made done.

    If the handler failed before it could return, record that there will be no result.
    """
    _record_progress(job, transition)
    if isinstance(transition.fate, to.Done | to.Overdue):
        return
    if transition.result_json:
        job.result_json = transition.result_json
    elif job.result_json in (PENDING, NEVER_RETURNED):
        job.result_json = None if isinstance(transition.fate, to.Marked) else NEVER_RETURNED
    job.awaited_at = job.awaited_at and now


def _record_progress(job: Job, transition: Transition) -> None:
    job.progress_json = transition.progress_json or job.progress_json
    job.detail_json = transition.detail_json or job.detail_json


def _record_attempt(job: Job, now: datetime, transition: Transition) -> None:
    _record_progress(job, transition)
    if (failure := transition.failure) and transition.timed_out:
        lifecycle.time_out(job, now, failure)
    elif failure:
        event = "rejected" if isinstance(transition.fate, to.Rejected) else "failed"
        lifecycle.spend_attempt(job, now, failure, event)
    if transition.killed:
        lifecycle.note(job, now, "killed", after=transition.spec.kill_after)


def _move_on(job: Job, now: datetime, transition: Transition, lease: float) -> None:
    match fate := transition.fate:
        case to.Done() | to.Marked() | to.Overdue():
            pass
        case to.Retried():
            lifecycle.retry(job, now, fate.delay)
            _revise(job, fate.revision)
        case to.Snoozed():
            lifecycle.snooze(job, now, fate.delay)
            _revise(job, fate.revision)
        case to.Suspended():
            inbox.begin_wait(job, now, fate.wait)
        case to.AfterCleanUps():
            _await_cleanups(job, now)
        case to.Dead():
            _blame(job, fate.failed_call)
            if not (fate.failed_call and _replay_for_revived_child(job, now, fate.failed_call)):
                end_unsuccessfully(job, now, transition.spec, "dead", fate.reason)
        case to.Rejected():
            _blame(job, fate.failed_call)
            lifecycle.end(job, now, "cancelled", "rejected")
        case to.Expired():
            end_unsuccessfully(job, now, transition.spec, "cancelled", "expired")
        case to.SetBack():
            _set_back(job, now, fate)
        case to.HandedBack() if fate.no_process:
            lifecycle.lack_process(job, now, fate.no_process)
        case to.HandedBack():
            job.crashes = transition.claim.crashes  # Undo `record_start`: no handler ran.
            lifecycle.hand_back(job, now)
        case to.Deferred():
            lifecycle.defer(job, now, fate.delay)
        case to.LacksKey():
            lifecycle.await_key(job, now, fate.fingerprint)
        case to.Refiled():
            # The job no longer counts against its old limit, so another job may now be allowed.
            requests.admission([job.limit_key], now)
            lifecycle.refile(job, now, fate.filing)
            if job.awaited_at:
                requests.deadlock_check_of_parents([job.id], now)
        case to.Split():
            lifecycle.split(job, now, fate.among, fate.delay, fate.cause)
        case to.Regrouped():
            lifecycle.regroup(job, now, fate.group, transition.claim.expires_at)
        case to.Published():
            lifecycle.publish(job, now, lease)
        case to.NotPublished():
            lifecycle.fail_to_publish(job, now, lease, fate.error_type)
        case _:
            assert_never(fate)


def _await_cleanups(job: Job, now: datetime) -> None:
    if inbox.is_over(job.id, [cleanups.AWAITED]):
        job.options_json = job.options._replace(after_cleanups=False).encode()
        db.update_each([job], ["options_json"])
        lifecycle.hand_back(job, now)
    else:
        expires_at = job.expires_at  # No handler has run, so it may still expire.
        inbox.begin_wait(job, now, Wait([cleanups.AWAITED], None))
        job.expires_at = expires_at


def _revise(job: Job, revision: Revision | None) -> None:
    if revision:
        lifecycle.revise(job, revision)
        db.update_each([job], ["payload_json", "queue", "priority", "options_json"])


def _blame(job: Job, call: Call | None) -> None:
    """Flag the workflow step whose failure ended the job, so that a replay runs it again."""
    if call:
        checkpoints.of(job.id, call).update(fatal=True)


def _replay_for_revived_child(job: Job, now: datetime, call: Call) -> bool:
    """Replay a workflow instead of marking it dead, if the child that failed has been replayed.

    Replaying a child normally replays its dead parents too, but it missed this one, which was not
    yet dead at that time. Returns whether the workflow was replayed.
    """
    if revived := bool(children.revived(job.id, call)):
        cascade.forget_failure(job)
        lifecycle.replay(job, now)
    return revived


def _set_back(job: Job, now: datetime, fate: to.SetBack) -> None:
    why = encryption.shown(fate.cause.message)
    if lifecycle.set_back(job, now, fate.cause, fate.patience):
        what = f"spends an attempt, after {job.setbacks} runs in a row to no end"
        log_job(logging.ERROR, job, f"{what}: {why}")
    else:
        level = logging.INFO if fate.patience == PASSING else logging.WARNING
        log_job(level, job, f"runs again: {why}")


def end_unsuccessfully(job: Job, now: datetime, spec: JobSpec, state: str, reason: str) -> None:
    """End a job as dead or expired, and enqueue its `on_failure` in the same transaction."""
    lifecycle.end(job, now, state, reason)
    if reason in ("crashed", "expired", "damaged"):  # Nothing else logs these ends.
        log_job(logging.WARNING, job, f"is {state}: {reason}")
    if reason == "deadlocked":
        log_job(logging.ERROR, job, f"is dead, because {job.error_text}")
    if spec.on_failure:
        inserts.insert_on_failure(spec, job.id, job.correlation_id, job.metadata_json)
