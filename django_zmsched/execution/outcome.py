"""How an attempt ended, as plain data that could cross a process boundary."""

from datetime import timedelta
from typing import Literal, NamedTuple

from ..common import tracebacks
from ..common.values import UNSTORABLE
from ..store.jobs.lifecycle import Failure
from ..store.records import Call, Revision, Wait

MAX_TRACEBACK = 8000


class Outcome(NamedTuple):
    kind: Literal[
        "returned",
        # Its completion marker has committed, whatever happened afterwards.
        "marked",
        "raised",
        # It raised an error that it `throws`.
        "rejected",
        "snoozed",
        "waiting",
        "timed-out",
        # A shutdown aborted it.
        "stopped",
        # The heartbeat saw that its claim had been taken away.
        "revoked",
        # Its own marker found that its claim was gone.
        "fenced-out",
        # The database refused its marker or a checkpoint because of another transaction.
        "contended",
        # The database could not take a checkpoint.
        "unrecorded",
        # It was isolated, and its process ended under it.
        "died",
        # The same, for a job that is to run again after that.
        "outlived",
        "unstarted",
        # It is isolated, and no process could be started for it.
        "no-process",
    ]
    result_json: str | None = None
    progress_json: str | None = None
    #: Time in the handler, if that has ended.
    seconds: float | None = None
    failure: Failure | None = None
    #: The reason with which the job is dead at once, or after its last attempt.
    fatal_reason: str = ""
    exhausted_reason: str = "attempts-exhausted"
    #: What `Retry` or `Snooze` asked for.
    delay: timedelta | None = None
    #: Whether it ignored its abort, so that its process had to be killed.
    killed: bool = False
    wait: Wait | None = None
    #: The call whose stored failure it did not catch.
    failed_call: Call | None = None
    detail_json: str | None = None
    #: What the next run gets. With a failure, the handler has granted itself one more attempt.
    revision: Revision | None = None
    #: The cause, if it was `contended`, `unrecorded` or `outlived`.
    setback: Failure | None = None


UNSTARTED = Outcome("unstarted")


def failure_of(error: BaseException, member: BaseException | None = None) -> Failure:
    """An error as text, whatever the handler put in it. A group is named after its `member`."""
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
