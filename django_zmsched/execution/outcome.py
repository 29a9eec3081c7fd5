"""Describes how an attempt ended, as plain data that can cross a process boundary."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from .. import encryption
from ..common import tracebacks
from ..common.values import UNSTORABLE
from ..declare.adapters import Revision
from ..store.records import Call, Failure, Wait

MAX_TRACEBACK = 8000


@dataclass(slots=True)
class Outcome:
    kind: Literal[
        "returned",
        # `mark_done()` has committed, so the job is done whatever the handler did afterwards.
        "marked",
        "raised",
        # The handler raised an error that the job lists in `throws`.
        "rejected",
        "snoozed",
        "waiting",
        "timed-out",
        # The job was isolated, and its process ended in the middle of it.
        "died",
        # Writing a checkpoint or marking the job done failed, as this replica no longer holds it.
        "fenced-out",
        # The replica's periodic check found that the job was cancelled or taken from this replica.
        "revoked",
        # Something else, such as a shutdown, cut the handler short through no fault of its own.
        "setback",
        # A workflow came to a step, an event or a result that this replica cannot decrypt.
        "no-key",
        "unstarted",
    ]
    result_json: str | None = None
    progress_json: str | None = None
    detail_json: str | None = None
    seconds: float | None = None
    #: Whether `mark_done()` has already stored everything, so that nothing is left to write.
    is_stored: bool = False
    #: The error of a failed run, which uses up one of the job's attempts.
    failure: Failure | None = None
    #: Why the handler could not start or finish, when that does not use up an attempt.
    cause: Failure | None = None
    #: Whether `cause` is likely to last, unlike a shutdown or a conflict over a lock.
    is_lasting: bool = False
    #: If this is set, the job is dead at once, with this reason.
    fatal_reason: str = ""
    #: The reason with which the job is dead if this was its last attempt.
    exhausted_reason: str = "attempts-exhausted"
    #: What `Retry` or `Snooze` asked for.
    delay: timedelta | None = None
    revision: Revision | None = None
    wait: Wait | None = None
    #: The workflow step or wait whose stored failure the handler did not catch.
    failed_call: Call | None = None
    #: The fingerprint of the encryption key that this replica lacked.
    missing_key: str = ""


UNSTARTED = Outcome("unstarted")


def failure_of(error: BaseException, member: BaseException | None = None) -> Failure:
    """Turn an error into storable text. For a group, `member` supplies the type and message."""
    named = type(error if member is None else member)
    kind = named.__qualname__
    try:
        text = tracebacks.text_of(error)
    except BaseException:
        text = f"{kind}: (its traceback cannot be shown)"
    path, message = f"{named.__module__}.{kind}", message_of(error if member is None else member)
    return Failure(storable(kind[:200]), _bounded(text), storable(path[:400]), message)


def message_of(error: BaseException) -> str:
    try:
        return _bounded(str(error))
    except BaseException:
        return "(its message cannot be shown)"


def _bounded(text: str) -> str:
    if len(text) > MAX_TRACEBACK:
        text = f"{text[: MAX_TRACEBACK // 2]}\n[...]\n{text[-MAX_TRACEBACK // 2 :]}"
    return storable(text)


def storable(text: str) -> str:
    return encryption.disarmed(UNSTORABLE.sub("\ufffd", text))
