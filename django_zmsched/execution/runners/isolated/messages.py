"""The messages between a replica and an isolated job's process. Aborts use another socket."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from ....store.records import Claim
from ...outcome import Outcome

#: Increase the number whenever a message changes. After a deploy, a replica may start a child
#: process from newer code, and it refuses one whose version differs from its own.
VERSION = 5, Claim._fields, Outcome.__match_args__


class Setup(NamedTuple):
    #: Maps each job that autodiscovery does not find to the module that the process must import.
    modules: Mapping[str, str]
    lease: float
    #: Whether to send errors to the replica, for its `on_error`, instead of reporting them here.
    passes_errors: bool


class Ready(NamedTuple):
    version: object
    names: frozenset[str]


class Start(NamedTuple):
    claim: Claim
    #: The claim's texts, decrypted.
    payload_json: str
    metadata_json: str | None
    #: The job's declared name. Its row, and so `claim`, may have an alias of that name instead.
    name: str
    attempts: int
    timeout: float | None
    #: The replica's current time if it uses a fake clock, as in tests. Otherwise None.
    now: datetime | None


class TimerStarted(NamedTuple):
    """An atomic job has got its transaction, and its timeout counts from now."""


class Progressed(NamedTuple):
    progress: tuple[float, float | None]
    detail_json: str | None


class Checkpointed(NamedTuple):
    """The job has written a checkpoint."""


class ReadEncrypted(NamedTuple):
    """A plain job has read something encrypted, so its outcome is to be encrypted."""


class Announced(NamedTuple):
    only_ready: bool


class Terminated(NamedTuple):
    """Tells the replica that the child process received SIGTERM while running a job."""


class Ended(NamedTuple):
    outcome: Outcome
    #: Whether the child process stays alive to take another job.
    stays: bool = True
    lacks_connection: bool = False
    timed_out: bool = False
    #: The handler's error, pickled, for the replica's `on_error`.
    error: bytes | None = None
