"""What a replica and its child tell each other. The reason for an abort goes by the keeper."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from ....store.records import Claim
from ...outcome import Outcome

#: A deploy may have upgraded this package on disk. Raise the number with any change to this file.
VERSION = 3, Claim._fields, Outcome.__match_args__


class Setup(NamedTuple):
    #: By name, the modules of jobs that discovery does not reach.
    modules: Mapping[str, str]
    lease: float
    #: Whether the replica has an `on_error`, so that the child must not report failures itself.
    passes_errors: bool


class Ready(NamedTuple):
    version: object
    names: frozenset[str]


class Start(NamedTuple):
    claim: Claim
    #: The claim may have an alias instead.
    name: str
    attempts: int
    timeout: float | None
    #: The time on the replica's clock, if that is not the system's.
    now: datetime | None


class TimerStarted(NamedTuple):
    """Of an atomic job, whose timeout counts from when it has its transaction."""


class Progressed(NamedTuple):
    progress: tuple[float, float | None]
    detail_json: str | None


class Checkpointed(NamedTuple):
    """It has written a step."""


class Announced(NamedTuple):
    only_ready: bool


class Terminated(NamedTuple):
    """It was sent SIGTERM during a job."""


class Ended(NamedTuple):
    outcome: Outcome
    #: Whether it takes another job.
    stays: bool = True
    lacks_connection: bool = False
    timed_out: bool = False
    #: Pickled, for the replica's `on_error`.
    error: bytes | None = None
