"""Defines the records that pass between the tables and a worker. Models would be too slow."""

import secrets
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple

#: A job's id, its token and its claim id. Every write of a claim's holder must match all three.
ClaimKey = tuple[str, int, int]
#: A new job's values by column. Absent columns are NULL, or the same for every new job.
Row = dict[str, Any]


class Holder(NamedTuple):
    """The replica that a claim gives its jobs to, and that claim's id."""

    replica: str
    claim_id: int
    #: False for a relay, which publishes the jobs and does not run them.
    to_run: bool = True


class Wanted(NamedTuple):
    """Jobs of these names, from `only` these queues, or from all if that is None, `but` those."""

    names: Collection[str]
    only: Collection[str] | None
    but: Collection[str]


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
    """Return a failure for a run that was cut short with no error from its handler."""
    return Failure("Aborted", why, "django_zmsched.exceptions.Aborted", why)


LOST_COMMIT = aborted("the database lost a commit")


class Patience(NamedTuple):
    """Says how often and how soon a job runs again when its runs keep being cut short."""

    #: How many setbacks in a row spend no attempt.
    free: int
    #: The seconds to wait before the third run. The delay then doubles, up to a minute.
    first_delay: float


#: `PASSING` suits a cause that goes away, such as a deploy. `LASTING` suits one that may stay.
PASSING, LASTING = Patience(10, 0.05), Patience(3, 1)


class Call(NamedTuple):
    """A step or a wait of a handler. A later run finds it again by its `name` and `use`."""

    name: str
    use: int
    kind: str
    #: The asyncio task that makes the call, or "" for the handler's own.
    branch: str = ""


class Checkpoint(NamedTuple):
    result_json: str | None = None
    error_type: str | None = None
    error_text: str | None = None
    until: datetime | None = None
    finished: bool = True


class StepWrite(NamedTuple):
    claim: Claim
    call: Call
    point: Checkpoint
    lease: float
    #: Whether the call has no row yet.
    is_new: bool
    #: Whether this is the last write in the transaction of an atomic step.
    atomic: bool = False
    seconds: float = 0
    now: datetime | None = None
    #: It is called before the write, under the fence, and may return another checkpoint to store.
    first: Callable[[Claim], Checkpoint | None] | None = None


class Record(NamedTuple):
    """A step or a wait, as an earlier run has stored it."""

    name: str
    use: int
    kind: str
    #: The asyncio task that made the call. It is None if release 1.1 wrote the row.
    branch: str | None
    #: Sorts calls in the order of their answers. The row's id breaks ties, since 1.1 stored no
    #: turn.
    turn: tuple[int, int]
    point: Checkpoint


class Awaited(NamedTuple):
    """A call that a job waits in. The order of these fields is a stored format."""

    kind: str
    name: str
    #: Which call of that name it is, from 1. It is None if release 1.1 began the wait.
    use: int | None = None
    #: The names of the events that end the wait.
    events: Sequence[str] = ()

    @property
    def is_for_children(self) -> bool:
        return self.kind in ("call", "gather")


class Wait(NamedTuple):
    """What a suspended job waits for. The wait ends at `until`, or when any call can go on."""

    calls: Sequence[Awaited]
    until: datetime | None


def new_claim_id() -> int:
    """Return a random id. A project may seed `random`, and a database may forget a counter."""
    return secrets.randbits(62)
