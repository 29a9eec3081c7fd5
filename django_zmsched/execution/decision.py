"""Decides what becomes of a job (done, retried, dead...), without reading a clock or database."""

from collections.abc import Callable
from datetime import timedelta

from ..store import transitions as to
from ..store.jobs import lifecycle
from ..store.records import LASTING, LOST_COMMIT, PASSING, Claim
from .outcome import Outcome

#: These outcomes mean that the handler was interrupted, and may have done only part of its work.
_CUT_SHORT = ("setback", "revoked", "fenced-out", "timed-out", "died")


def refusal(claim: Claim, allowed: int) -> to.Fate | None:
    """Return `Expired` or `Dead` if a claimed job must not be started, or None if it may be."""
    if claim.expires_at and claim.started_at and claim.expires_at <= claim.started_at:
        return to.Expired()
    if claim.crashes >= lifecycle.CRASHED:
        return to.Dead("crashed")
    # This happens if the final attempt timed out, and its replica died before the handler ended.
    if claim.attempts and claim.attempts >= allowed:
        return to.Dead("attempts-exhausted")
    return None


def decide_for_several(outcome: Outcome, backoff: Callable[[], timedelta], among: int) -> to.Fate:
    """Return what becomes of each item after a bulk job's call of `among` items, two or more.

    A failure is blamed on none of them. They run again in smaller sets, until one fails alone.
    """
    if outcome.kind == "fenced-out":
        return to.Split(among, timedelta(), None)
    if outcome.failure:
        return to.Split(
            among, backoff() if outcome.delay is None else outcome.delay, outcome.failure
        )
    return decide(outcome, backoff, is_last=False)


def decide(
    outcome: Outcome, backoff: Callable[[], timedelta], *, is_last: bool, rerun: bool = True
) -> to.Fate:
    """Return what becomes of the job after this outcome. `is_last` means no attempt is left."""
    if not rerun and outcome.kind in _CUT_SHORT:
        spent = outcome.kind == "timed-out" and is_last
        return to.Dead(outcome.exhausted_reason if spent else "crashed")
    match outcome.kind:
        case "returned":
            return to.DONE
        case "marked":
            return to.Marked(outcome.is_stored)
        case "unstarted":
            return to.HandedBack(outcome.cause)
        # A revoked job no longer belongs to this replica, so this write normally matches no row. It
        # takes effect only if a database failover undid the revocation.
        case "setback" | "revoked":
            patience = LASTING if outcome.is_lasting else PASSING
            return to.SetBack(outcome.cause or LOST_COMMIT, patience)
        case "waiting":
            assert outcome.wait is not None
            return to.Suspended(outcome.wait)
        case "no-key":
            return to.LacksKey(outcome.missing_key)
        case "rejected":
            return to.Rejected(outcome.failed_call)
        case "snoozed":
            return to.Snoozed(outcome.delay or timedelta(), outcome.revision)
    if outcome.fatal_reason:
        return to.Dead(outcome.fatal_reason, outcome.failed_call)
    if is_last and not outcome.revision:
        return to.Dead(outcome.exhausted_reason, outcome.failed_call)
    return to.Retried(backoff() if outcome.delay is None else outcome.delay, outcome.revision)
