"""What passes between the job table and a worker. A model instance would be too slow."""

import secrets
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

#: A job's id, its token and its claim id. Every write of a claim's holder must match all three.
ClaimKey = tuple[str, int, int]


#: The columns of a new job. Those that are absent are NULL, or the same for every new job.
Row = dict[str, Any]


class Holder(NamedTuple):
    """Whom a claim gives its jobs to."""

    replica: str
    claim_id: int
    #: False for a relay, which publishes the jobs and does not run them.
    to_run: bool = True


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

    def advanced(self) -> "Claim":
        """Return the claim after one more checkpoint. Progress gives a job its attempts back."""
        return self._replace(checkpoints=(self.checkpoints or 0) + 1, attempts=0)


class Failure(NamedTuple):
    kind: str
    traceback: str
    class_path: str
    message: str = ""


def aborted(why: str) -> Failure:
    """Return the cause of a setback that no error of the handler's has brought about."""
    return Failure("Aborted", why, "django_zmsched.exceptions.Aborted", why)


LOST_COMMIT = aborted("the database lost a commit")


class Patience(NamedTuple):
    """How a job is treated whose runs keep being handed back."""

    #: So many in a row spend no attempt.
    free: int
    #: Seconds before the third run. They double from there, up to a minute.
    first_delay: float


#: For a cause that comes and goes, such as a deploy; and for one that may well stay.
PASSING, LASTING = Patience(10, 0.05), Patience(3, 1)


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


class StepWrite(NamedTuple):
    """A checkpoint that is to be stored."""

    claim: Claim
    call: Call
    point: Checkpoint
    lease: float
    #: Whether the call has no row yet.
    is_new: bool
    #: Whether this is the last write in the transaction of an atomic step.
    atomic: bool = False
    #: How long the step took.
    seconds: float = 0
    now: datetime | None = None
    #: Called in the same transaction, under the fence. It may return another checkpoint to store.
    first: Callable[[Claim], Checkpoint | None] | None = None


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
