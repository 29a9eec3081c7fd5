"""What passes between the job table and a worker. A model instance would be too slow."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ..declare.limits import LimitSpec

#: A job's id, its token and its claim id. Every write of a claim's holder must match all three.
ClaimKey = tuple[str, int, int]


class Claim(NamedTuple):
    """The columns of a job, as they were when it was claimed."""

    id: str
    token: int
    claim_id: int
    name: str
    queue: str
    payload_json: str
    attempts: int
    crashes: int
    enqueued_at: datetime
    due_at: datetime
    #: None for a relay's claim, which publishes the job and does not run it.
    started_at: datetime | None
    expires_at: datetime | None
    dedupe_key: str | None
    correlation_id: str | None
    metadata_json: str | None
    options_json: str | None
    limit_key: str | None
    awaited_at: datetime | None
    checkpoints: int | None
    setbacks: int | None

    @property
    def key(self) -> ClaimKey:
        return self[:3]


@dataclass(slots=True)
class Success:
    claim: Claim
    result_json: str | None = None
    progress_json: str | None = None
    dedupe_seconds: int = 0
    #: The job's limit, if the next job under its key can simply take its place.
    limit: LimitSpec | None = None

    @property
    def written(self) -> tuple[str | None, str | None, int]:
        return self.result_json, self.progress_json, self.dedupe_seconds


class Revision(NamedTuple):
    """What a retry or a snooze changes in its job."""

    payload_json: str
    queue: str
    priority: int
    options: dict[str, Any]


class Call(NamedTuple):
    """One of a handler's steps or waits, by what it is found again in a later run."""

    name: str
    use: int
    kind: str
    #: The task that makes it, or "" for the handler's own.
    branch: str = ""


class Checkpoint(NamedTuple):
    result_json: str | None = None
    error_type: str | None = None
    error_text: str | None = None
    until: datetime | None = None
    finished: bool = True


class Record(NamedTuple):
    """A call as an earlier run has left it."""

    name: str
    use: int
    kind: str
    #: None if release 1.1 wrote it.
    branch: str | None
    #: Orders the answers. Ids break the ties among those of release 1.1.
    turn: tuple[int, int]
    point: Checkpoint


class Awaited(NamedTuple):
    """A call that a job waits in. The order of these fields is a stored format."""

    kind: str
    name: str
    #: None if only the name is known.
    use: int | None = None
    #: The names of the events that end it.
    events: Sequence[str] = ()

    @property
    def is_for_children(self) -> bool:
        return self.kind in ("call", "gather")


class Wait(NamedTuple):
    """It ends when any of its calls can go on."""

    calls: Sequence[Awaited]
    until: datetime | None


def new_claim_id() -> int:
    """Not from `random`, which a project may seed, and not from the database, which may forget."""
    return secrets.randbits(62)
