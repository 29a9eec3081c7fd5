"""The messages between a replica and its child. Only an abort goes through the keeper instead."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from ....store.records import Claim
from ...outcome import Outcome

#: A deploy may give a child newer code than its replica. Raise the number if any message changes.
VERSION = 3, Claim._fields, Outcome.__match_args__


class Setup(NamedTuple):
    #: Maps each job that discovery does not find to the module that declares it.
    modules: Mapping[str, str]
    lease: float
    #: Whether the replica has an `on_error`, so that the child must not report failures itself.
    passes_errors: bool


class Ready(NamedTuple):
    version: object
    names: frozenset[str]


class Start(NamedTuple):
    claim: Claim
    #: The job's declared name. The claim may have one of its aliases instead.
    name: str
    attempts: int
    timeout: float | None
    #: The time on the replica's clock, if that is not the system's.
    now: datetime | None


class TimerStarted(NamedTuple):
    """An atomic job has got its transaction, and its timeout counts from now."""


class Progressed(NamedTuple):
    progress: tuple[float, float | None]
    detail_json: str | None


class Checkpointed(NamedTuple):
    """The job has written a checkpoint."""


class Announced(NamedTuple):
    only_ready: bool


class Terminated(NamedTuple):
    """The child was sent SIGTERM during a job."""


class Ended(NamedTuple):
    outcome: Outcome
    #: Whether the child will take another job.
    stays: bool = True
    lacks_connection: bool = False
    timed_out: bool = False
    #: The handler's error, pickled, for the replica's `on_error`.
    error: bytes | None = None
