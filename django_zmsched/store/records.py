"""Light records that pass between the tables and a worker. Model instances would be too slow."""

import secrets
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from ..declare.limits import Filing
from ..encryption import PREFIX

#: Identifies one claim on a job, as the values of its `id`, `token` and `claim_id` columns. A
#: worker's write applies only if the row still has all three. Otherwise the worker has lost the
#: job.
ClaimKey = tuple[str, int, int]
#: A new job's values, by column name. A column is left out if it is NULL, or if it has the same
#: value for every new job.
Row = dict[str, Any]


class Holder(NamedTuple):
    """The replica that is claiming jobs, and the random id that it writes to each of them."""

    replica: str
    claim_id: int
    #: False if the jobs are claimed to be sent to a Celery broker, and not to be run here.
    to_run: bool = True


class Wanted(NamedTuple):
    """Says which jobs to claim: those that have one of these `names`.

    They must be in one of the queues in `only` (None means any queue), and in none of `but`.
    """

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
    #: None if the job was claimed to be sent to a Celery broker, and not to be run here.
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
    fair_key: str | None
    limit_keys_json: str | None
    debounce_key: str | None

    @property
    def filing(self) -> Filing:
        return Filing(self.limit_key, self.limit_keys_json)

    @property
    def key(self) -> ClaimKey:
        return self[:3]

    @property
    def is_encrypted(self) -> bool:
        """Whether the store has to encrypt all that it writes under this claim."""
        return self.payload_json.startswith(PREFIX)

    def advanced(self) -> "Claim":
        """Return the claim after one more checkpoint, which also resets the job's attempts."""
        return self._replace(checkpoints=(self.checkpoints or 0) + 1, attempts=0)


class Place(NamedTuple):
    """A ready job, as far as choosing it takes. These sort in the order in which jobs start."""

    #: The job's priority, negated.
    rank: int
    next_attempt_at: datetime
    id: str
    size: int
    crashes: int
    setbacks: int | None
    bulk_group: str | None
    bulk_size: int | None
    expires_at: datetime | None


class Names(NamedTuple):
    """The names that have claimable jobs in one queue: without a fair key, and with one."""

    plain: list[str]
    fair: list[str]

    def only(self, test: Callable[[str], bool]) -> "Names":
        return Names([*filter(test, self.plain)], [*filter(test, self.fair)])


class Level(NamedTuple):
    """The claimable jobs of one queue and priority. Among them, fair keys take turns."""

    queue: str
    priority: int


#: A claimable job that has a fair key: that key, when the job was due, its id, and its size.
Entrant = tuple[str, datetime, str, int]


#: A job that counts against its limits: `limit_key`, id, name, `started_at` and `limit_keys_json`.
InUse = tuple[Any, UUID, str, datetime | None, str | None]


class Head(NamedTuple):
    """One of the first jobs that a line holds back."""

    #: The job's priority, negated.
    rank: int
    next_attempt_at: datetime
    id: str
    name: str
    fair_key: str | None
    limit_key: str
    limit_keys_json: str | None
    blocked_by: str | None
    blocked_at: datetime | None

    @property
    def filing(self) -> Filing:
        return Filing(self.limit_key, self.limit_keys_json)


class Failure(NamedTuple):
    kind: str
    traceback: str
    class_path: str
    message: str = ""
    #: The workflow's step in which the run failed, if any, spelled as `str(Step)` spells it.
    step: str = ""


def aborted(why: str) -> Failure:
    """Return a failure for a run that was cut short with no error from its handler."""
    return Failure("Aborted", why, "django_zmsched.exceptions.Aborted", why)


LOST_COMMIT = aborted("the database lost a commit")


class Patience(NamedTuple):
    """Says how often and how soon a job runs again when its runs keep being cut short."""

    #: How many runs in a row may be cut short before they count as failed attempts.
    free: int
    #: The seconds to wait after the second run is cut short (there is no wait after the first). The
    #: delay doubles with each further run, up to about a minute.
    first_delay: float


#: `PASSING` is for a cause that should soon be over, such as a deploy, and `LASTING` is for one
#: that is likely to persist. The first allows more reruns, with shorter delays.
PASSING, LASTING = Patience(10, 0.05), Patience(3, 1)


class Call(NamedTuple):
    """Identifies a step, sleep or wait of a workflow: the `use`-th one with this `name`."""

    name: str
    use: int
    kind: str
    #: The asyncio task that runs the step, or "" for the handler itself.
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
    #: Whether the step has no `Step` row yet, so that one must be inserted.
    is_new: bool
    #: Whether this is the last write in the transaction of an atomic step.
    atomic: bool = False
    seconds: float = 0
    now: datetime | None = None
    #: Called in the same transaction before the write. It may return a checkpoint to store instead.
    first: Callable[[Claim], Checkpoint | None] | None = None


class Record(NamedTuple):
    """A step or a wait, as an earlier run has stored it."""

    name: str
    use: int
    kind: str
    #: The asyncio task that ran the step. It is None if django-zmsched 1.1 wrote the row.
    branch: str | None
    #: A key that sorts steps in the order in which they finished: (`Step.turn`, row id). The row id
    #: orders the steps written by django-zmsched 1.1, which stored no `turn`.
    turn: tuple[int, int]
    point: Checkpoint


class Awaited(NamedTuple):
    """One thing that a suspended job waits for: a sleep, an event or child jobs."""

    # It is stored as a JSON list, so the fields must keep their order.

    kind: str
    name: str
    #: 1 for the job's first wait with this name, 2 for its second, and so on. It is None if the
    #: wait began under django-zmsched 1.1, which did not store this number.
    use: int | None = None
    #: The names of the events that end the wait.
    events: Sequence[str] = ()

    @property
    def is_for_children(self) -> bool:
        return self.kind in ("call", "gather")


class Wait(NamedTuple):
    """What a suspended job waits for. It wakes at `until`, or when any of `calls` is over."""

    calls: Sequence[Awaited]
    until: datetime | None


def new_claim_id() -> int:
    """Return a random id for a claim.

    It does not use `random`, which the project may have seeded, nor a counter in the database,
    which could repeat a value after a failover.
    """
    return secrets.randbits(62)
