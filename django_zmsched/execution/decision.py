"""What is to become of a job. Pure functions: no clock, no database and none of users' code."""

from datetime import timedelta
from typing import Literal, NamedTuple

from ..store.jobs import lifecycle
from ..store.records import Claim
from .outcome import Outcome


class Decision(NamedTuple):
    """It applies only if the claim still stands when it is written."""

    step: Literal[
        "done",
        "retry",
        "snoozed",
        "waiting",
        "dead",
        "expired",
        "rejected",
        # Back in line: after it had started, before that, or after a delay. Only the first can
        # spend an attempt, when it has happened too often in a row.
        "handed-back",
        "unstarted",
        "deferred",
        # The handler is past its timeout and still runs. Another decision follows.
        "overdue",
        # It belongs under another limit's key.
        "refiled",
        "published",
        "not-published",
    ]
    #: The reason of a dead job, the key to refile under, or the type of a transport's error.
    detail: str = ""
    #: A retry without one waits as long as the job's backoff says.
    delay: timedelta | None = None


DONE = Decision("done")
#: After these, nobody knows how much of its effect a handler has had.
_CUT_SHORT = ("stopped", "revoked", "contended", "unrecorded", "fenced-out", "timed-out", "died")


def refusal(claim: Claim, allowed: int) -> Decision | None:
    """Why a claimed job must not be started, if there is a reason."""
    if claim.expires_at and claim.started_at and claim.expires_at <= claim.started_at:
        return Decision("expired")
    if claim.crashes >= lifecycle.CRASHED:
        return Decision("dead", "crashed")
    # Its last attempt timed out, and its process died before the handler had ended.
    if claim.attempts and claim.attempts >= allowed:
        return Decision("dead", "attempts-exhausted")
    return None


def decide(outcome: Outcome, attempt: int, allowed: int, *, rerun: bool = True) -> Decision:
    """`attempt` counts from 1, and `allowed` is how many the job may have."""
    if not rerun and outcome.kind in _CUT_SHORT:
        spent = outcome.kind == "timed-out" and attempt >= allowed
        return Decision("dead", outcome.exhausted_reason if spent else "crashed")
    match outcome.kind:
        case "returned" | "marked":
            return DONE
        case "unstarted" | "no-process":
            return Decision("unstarted")
        # A revoked claim stands again only if the database has forgotten the revocation.
        case "stopped" | "revoked" | "contended" | "unrecorded" | "outlived":
            return Decision("handed-back")
        case "waiting" | "rejected":
            return Decision(outcome.kind)
        case "snoozed":
            return Decision("snoozed", delay=outcome.delay)
    if outcome.fatal_reason:
        return Decision("dead", outcome.fatal_reason)
    if attempt >= allowed and not outcome.revision:
        return Decision("dead", outcome.exhausted_reason)
    return Decision("retry", delay=outcome.delay)
