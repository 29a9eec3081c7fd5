"""Describes how an attempt ended, as plain data that can cross a process boundary."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from ..common import tracebacks
from ..common.values import UNSTORABLE
from ..declare.adapters import Revision
from ..store.records import Call, Failure, Wait

MAX_TRACEBACK = 8000


@dataclass(slots=True)
class Outcome:
    kind: Literal[
        "returned",
        # The job's completion marker has committed, whatever happened afterwards.
        "marked",
        "raised",
        # The handler raised an error that the job lists in `throws`.
        "rejected",
        "snoozed",
        "waiting",
        "timed-out",
        # The job was isolated, and its process ended in the middle of it.
        "died",
        # The job's own marker or checkpoint found that its claim was gone.
        "fenced-out",
        # The heartbeat saw that the job's claim had been taken away.
        "revoked",
        # Something else, such as a shutdown, cut the handler short through no fault of its own.
        "setback",
        "unstarted",
    ]
    result_json: str | None = None
    progress_json: str | None = None
    detail_json: str | None = None
    #: How long the handler took, if it has ended.
    seconds: float | None = None
    #: Whether the completion marker has stored everything, so that nothing is left to write.
    is_stored: bool = False
    #: The error that spends an attempt.
    failure: Failure | None = None
    #: What kept the handler from starting or from finishing, where no attempt is spent.
    cause: Failure | None = None
    #: Whether `cause` is likely to last, unlike a shutdown or a conflict over a lock.
    is_lasting: bool = False
    #: A `fatal_reason` makes the job dead at once, and `exhausted_reason` after its last attempt.
    fatal_reason: str = ""
    exhausted_reason: str = "attempts-exhausted"
    #: What `Retry` or `Snooze` asked for.
    delay: timedelta | None = None
    revision: Revision | None = None
    wait: Wait | None = None
    #: The workflow call whose stored failure the handler did not catch.
    failed_call: Call | None = None


UNSTARTED = Outcome("unstarted")


def failure_of(error: BaseException, member: BaseException | None = None) -> Failure:
    """Turn any error into text that can be stored. A group is named after its `member`."""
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
    return UNSTORABLE.sub("\ufffd", text)
