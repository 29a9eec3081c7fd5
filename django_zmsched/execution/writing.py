"""Stores results, in sets. A row that cannot be written holds up no other."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial

from ..common import values
from ..declare.jobspec import JobSpec, dotted_path
from ..declare.limits import LimitSpec, Rate, name_of
from ..declare.prepared import prepare_on_failure
from ..declare.results import NEVER_RETURNED, PENDING, missing, unstorable
from ..enqueueing import api
from ..exceptions import Aborted
from ..models import Job
from ..store import db, faults
from ..store.jobs import cascade, changes, claims, damage, inserts, lifecycle, results
from ..store.limits import starts
from ..store.records import Claim, ClaimKey, Success
from ..store.workflows import checkpoints, children, inbox
from .conclusion import Result
from .decision import Decision
from .jobs import dedupe_seconds_of
from .observers import log_job
from .outcome import Outcome


@dataclass
class Receipt:
    """What a write has to say about particular claims. All others are settled."""

    #: To be tried again: somebody holds their rows' locks, or their rows refuse every write.
    locked: set[ClaimKey] = field(default_factory=set)
    refused: dict[ClaimKey, Exception] = field(default_factory=dict)
    #: Ended as `damaged`, instead of as they were decided.
    set_aside: set[ClaimKey] = field(default_factory=set)
    #: Fenced out by a change that was rolled back with the handler's own transaction.
    changed_themselves: set[ClaimKey] = field(default_factory=set)


def write(batch: Sequence[Result], lease: float) -> Receipt:
    """It raises only for an outage. Every write matches a claim, so repeating one is harmless."""
    receipt = Receipt()

    def store(some: Sequence[Result]) -> None:
        _store(some, lease, receipt)

    def store_or_simplify(result: Result) -> None:
        for _, error in faults.isolate([result], store):
            store([_plainer(result, error)])
            if result.outcome.result_json:
                what = f"is done, with no result kept: {faults.summary(error)}"
                log_job(logging.WARNING, result.claim, what)

    for result, error in faults.isolate(batch, store):
        key, step = result.claim.key, f"stored as {result.decision.step}"
        again = partial(store_or_simplify, result)
        match damage.set_aside(claims.matching(key), key[0], step, error, again):
            case "stuck":
                receipt.refused[key] = error
            case "dead":
                receipt.set_aside.add(key)
    return receipt


def _plainer(result: Result, error: Exception) -> Result:
    """Without the text that a handler chose, which the database may be unable to hold."""
    failure = result.outcome.failure
    failure = failure and lifecycle.Failure(*map(values.ascii_only, failure))
    failure = failure and failure._replace(kind=failure.kind[:200])
    why = unstorable(f"the database raised {type(error).__name__}")
    result_json = result.outcome.result_json and missing(why)
    return replace(
        result, outcome=result.outcome._replace(result_json=result_json, failure=failure)
    )


def _store(batch: Sequence[Result], lease: float, receipt: Receipt) -> None:
    successes: list[Success] = []
    others: dict[ClaimKey, list[Result]] = defaultdict(list)
    batch = _in_step(batch)
    _keep_turns(batch)
    receipt.locked |= (postponed := _store_details(batch))
    for result in batch:
        claim, spec, outcome = result.claim, result.spec, result.outcome
        if postponed and claim.key in postponed:
            continue
        if outcome.kind == "returned":
            seconds = dedupe_seconds_of(claim, spec) if claim.dedupe_key else 0
            limit = claim.limit_key and _limit_of_places(spec, claim.limit_key)
            successes.append(
                Success(claim, outcome.result_json, outcome.progress_json, seconds, limit or None)
            )
        # An atomic job's marker has stored everything. Any other came before the result.
        elif outcome.kind != "marked" or (
            not spec.atomic
            and (outcome.result_json or outcome.progress_json or not spec.handler.returns_nothing)
        ):
            others[claim.key].append(result)
    for chunk in _chunks(successes):
        receipt.locked.update(each.claim.key for each in results.complete(chunk))

    def apply_each(job: Job, now: datetime) -> None:
        key = claims.key_of(job)
        for result in others[key]:
            # A timeout and the end that follows it may come together.
            if claims.key_of(job) == key:
                _apply(job, now, result, lease, receipt)

    receipt.locked |= _change(list(others), apply_each)


def _keep_turns(batch: Sequence[Result]) -> None:
    """Tell rates which jobs never started, so that those are handed back with their room."""
    unstarted: dict[tuple[str | None, Rate], list[Claim]] = defaultdict(list)
    for each in batch:
        if (limit := each.spec.limit) and limit.rate and each.decision.step == "unstarted":
            unstarted[each.claim.limit_key, limit.rate].append(each.claim)
    for (_, rate), held in unstarted.items():
        for some in db.slices(held):
            with faults.suppress_unless_outage():  # A damaged key is for admission to repair.
                starts.postpone(some, rate)


def _store_details(batch: Sequence[Result]) -> set[ClaimKey]:
    """Apart, and first, so that the statement for all successes needs no column for a few."""
    details = {
        each.claim.key: each.outcome.detail_json
        for each in batch
        if each.outcome.detail_json and each.outcome.kind == "returned"
    }

    def keep(job: Job, now: datetime) -> None:
        job.detail_json = details[claims.key_of(job)]

    return _change(list(details), keep)


def _change(keys: list[ClaimKey], how: Callable[[Job, datetime], None]) -> set[ClaimKey]:
    return {locked for some in db.slices(keys) for locked in claims.change(set(some), how)}


def _in_step(batch: Sequence[Result]) -> Sequence[Result]:
    """A failover may have lost a run's checkpoint, or the run the answer to one. It runs again."""
    doubtful = [
        each.claim
        for each in batch
        if each.claim.checkpoints or each.outcome.kind in ("fenced-out", "died")
    ]
    if not (forgotten := doubtful and checkpoints.out_of_step(doubtful)):
        return batch
    again = Decision("handed-back"), Outcome("revoked")
    return [
        Result(each.claim, each.spec, *again)
        if each.claim.key in forgotten and each.decision.step != "overdue"
        else each
        for each in batch
    ]


def _limit_of_places(spec: JobSpec, key: str) -> LimitSpec | None:
    """The job's limit, if it is the one that the key belongs to, and has no rate."""
    limit = spec.limit
    return limit if limit and not limit.rate and limit.name == name_of(key) else None


def _chunks(successes: Sequence[Success]) -> Iterator[Sequence[Success]]:
    for some in db.slices(successes, results.most_at_a_time()):
        size = sum(len(each.result_json) for each in some if each.result_json)
        if size <= db.BATCH_BYTES or len(some) == 1:
            yield some
        else:
            yield from _chunks(some[: len(some) // 2])
            yield from _chunks(some[len(some) // 2 :])


def _apply(job: Job, now: datetime, result: Result, lease: float, receipt: Receipt) -> None:
    """The row is locked, and the claim stands."""
    claim, spec, decision, outcome = result.claim, result.spec, result.decision, result.outcome
    job.progress_json = outcome.progress_json or job.progress_json
    job.detail_json = outcome.detail_json or job.detail_json
    if job.state == "done":  # The marker committed, whatever happened after it.
        if decision.step != "overdue":
            _add_result(job, now, outcome)
        return
    if job.state != "running":
        return
    if outcome.failure and outcome.kind == "timed-out":
        lifecycle.time_out(job, now, outcome.failure)
    elif outcome.failure and outcome.kind != "no-process":
        event = "rejected" if outcome.kind == "rejected" else "failed"
        lifecycle.spend_attempt(job, now, outcome.failure, event)
    if outcome.killed:
        lifecycle.note(job, now, "killed", after=spec.kill_after)
    if outcome.kind == "fenced-out":
        receipt.changed_themselves.add(claim.key)
    if outcome.failed_call and decision.step in ("dead", "rejected"):
        checkpoints.of(job.id, outcome.failed_call).update(fatal=True)
        # A child was replayed too late for the call, and too early to find this job dead.
        if decision.step == "dead" and children.revived(job.id, outcome.failed_call):
            cascade.forget_failure(job)
            lifecycle.replay(job, now)
            return

    delay = decision.delay or timedelta()
    match decision.step:
        case "retry":
            lifecycle.retry(job, now, delay)
            _revise(job, outcome)
        case "rejected":
            lifecycle.end(job, now, "cancelled", "rejected")
        case "snoozed":
            lifecycle.snooze(job, now, delay)
            _revise(job, outcome)
        case "waiting":
            assert outcome.wait is not None
            inbox.begin_wait(job, now, outcome.wait)
        case "dead":
            end_unsuccessfully(job, now, spec, "dead", decision.detail)
        case "expired":
            end_unsuccessfully(job, now, spec, "cancelled", "expired")
        # "done": the marker committed, and yet the row is not done. The database has forgotten that
        # commit, and the effect with it, so the job has to run again.
        case "handed-back" | "done":
            _set_back(job, now, outcome)
        case "unstarted" if outcome.failure:
            lifecycle.lack_process(job, now, outcome.failure)
        case "unstarted":
            job.crashes = claim.crashes  # Its start may have been recorded all the same.
            lifecycle.hand_back(job, now)
        case "deferred":
            lifecycle.defer(job, now, delay)
        case "refiled":
            changes.request_admission([job.limit_key], now)  # The old key has its room back.
            lifecycle.refile(job, now, decision.detail)
            if job.awaited_at:
                changes.check_parents_for_deadlock([job.id], now)
        case "published":
            lifecycle.publish(job, now, lease)
        case "not-published":
            lifecycle.fail_to_publish(job, now, lease, decision.detail)
        case "overdue":
            pass


def _revise(job: Job, outcome: Outcome) -> None:
    if outcome.revision:
        lifecycle.revise(job, outcome.revision)
        db.update_each([job], ["payload_json", "queue", "priority", "options_json"])


def _add_result(job: Job, now: datetime, outcome: Outcome) -> None:
    """Store what a handler returned after its marker, or that it never returned."""
    if outcome.result_json:
        job.result_json = outcome.result_json
    elif job.result_json in (PENDING, NEVER_RETURNED):
        job.result_json = None if outcome.kind == "marked" else NEVER_RETURNED
    job.awaited_at = job.awaited_at and now


def _set_back(job: Job, now: datetime, outcome: Outcome) -> None:
    why = "its replica shut down" if outcome.kind == "stopped" else "the database lost a commit"
    failure = outcome.setback or lifecycle.Failure("Aborted", why, dotted_path(Aborted), why)
    lasts = outcome.kind == "unrecorded"
    if lifecycle.set_back(job, now, failure, lifecycle.LASTING if lasts else lifecycle.PASSING):
        what = f"spends an attempt, after {job.setbacks} runs in a row to no end"
        log_job(logging.ERROR, job, f"{what}: {failure.message}")
    else:
        log_job(logging.WARNING if lasts else logging.INFO, job, f"runs again: {failure.message}")


def end_unsuccessfully(job: Job, now: datetime, spec: JobSpec, state: str, reason: str) -> None:
    """End a job as dead or expired, and enqueue its `on_failure` in the same transaction."""
    lifecycle.end(job, now, state, reason)
    if reason in ("crashed", "expired", "damaged"):  # No observer hears of these.
        log_job(logging.WARNING, job, f"is {state}: {reason}")
    if reason == "deadlocked":
        log_job(logging.ERROR, job, f"is dead, because {job.error_text}")
    if spec.on_failure:
        prepared = api.unattended(prepare_on_failure(spec.on_failure, job.id, job.correlation_id))
        with suppress(ValueError, TypeError):
            # It belongs to the failed job's tenant and trace, whatever the hooks see here.
            prepared.metadata |= job.metadata
        inserts.insert(prepared)
