"""The outcomes that a worker reports for a claimed job. `jobs.applying` writes them."""

from dataclasses import dataclass
from datetime import timedelta

from ..declare.adapters import Revision
from ..declare.jobspec import JobSpec
from ..declare.limits import Filing
from ..declare.prepared import dedupe_seconds
from .records import Call, Claim, Failure, Patience, Wait


@dataclass(frozen=True)
class Done:
    """The handler has returned without an error."""


@dataclass(frozen=True)
class Marked:
    """The job was already marked done in its handler's transaction.

    That was the work of `mark_done()` or `atomic=True`. If `is_complete` is False, a final write is
    still needed, for example to store the value that the handler returned.
    """

    is_complete: bool


@dataclass(frozen=True)
class Overdue:
    """The handler is past its timeout and still runs, so the worker keeps the job for now."""


@dataclass(frozen=True)
class Retried:
    delay: timedelta
    revision: Revision | None = None


@dataclass(frozen=True)
class Snoozed:
    delay: timedelta
    revision: Revision | None = None


@dataclass(frozen=True)
class Suspended:
    """The workflow waits for a time, an event or its children."""

    wait: Wait


@dataclass(frozen=True)
class AfterCleanUps:
    """The workflow has started over, and is requeued to begin once its clean-ups have finished."""


@dataclass(frozen=True)
class Dead:
    reason: str
    #: The step or wait whose stored failure the handler did not catch.
    failed_call: Call | None = None


@dataclass(frozen=True)
class Rejected:
    """The handler raised an error that the job lists in `throws`."""

    failed_call: Call | None = None


@dataclass(frozen=True)
class Expired:
    """The job was not started in time."""


@dataclass(frozen=True)
class SetBack:
    """The handler was cut short through no fault of its own, and the job runs again."""

    cause: Failure
    patience: Patience


@dataclass(frozen=True)
class HandedBack:
    """The handler was never called, so the job is requeued and keeps its place."""

    #: If the reason is that no child process could be started for the job, this is the error.
    no_process: Failure | None = None


@dataclass(frozen=True)
class Deferred:
    """The job is requeued for later, because it must run alone and this replica is too busy.

    A job must run alone after crashes, so that another crash can be blamed on it.
    """

    delay: timedelta


@dataclass(frozen=True)
class LacksKey:
    """This replica cannot decrypt the job, which is to wait for one that has this key."""

    fingerprint: str


@dataclass(frozen=True)
class Refiled:
    """The job was stored with some limit keys, and the present code gives it others."""

    filing: Filing


@dataclass(frozen=True)
class Split:
    """The item's call failed, and it had other items too. It runs again in a smaller set."""

    #: How many items the call had.
    among: int
    delay: timedelta
    #: The call's error. It is None if the call was rolled back because an item was cancelled.
    cause: Failure | None


@dataclass(frozen=True)
class Regrouped:
    """The item was left out of its call, because it is not of the group that it was stored with."""

    group: str | None


@dataclass(frozen=True)
class Published:
    """The broker has accepted the job's message."""


@dataclass(frozen=True)
class NotPublished:
    error_type: str


#: Every outcome that a worker can report for a claimed job.
Fate = (
    Done
    | Marked
    | Overdue
    | Retried
    | Snoozed
    | Suspended
    | AfterCleanUps
    | Dead
    | Rejected
    | Expired
    | SetBack
    | HandedBack
    | Deferred
    | LacksKey
    | Refiled
    | Split
    | Regrouped
    | Published
    | NotPublished
)
DONE, HANDED_BACK = Done(), HandedBack()


@dataclass(slots=True)  # A frozen dataclass would be slower to make.
class Transition:
    """All that is to be stored about one attempt. It is ignored if the worker has lost the job."""

    claim: Claim
    spec: JobSpec
    fate: Fate
    result_json: str | None = None
    progress_json: str | None = None
    detail_json: str | None = None
    #: How long the handler took, if it has ended.
    seconds: float | None = None
    #: The error, if the run failed and so uses up one of the job's attempts. `timed_out` says
    #: whether that error is the job's timeout.
    failure: Failure | None = None
    timed_out: bool = False
    #: Whether the handler's process was killed, because it did not stop when told to.
    killed: bool = False
    #: Whether the handler was told to stop because this worker seemed to have lost the job.
    lost_claim: bool = False

    @property
    def kept_seconds(self) -> float | None:
        """How long the job's row stays once it is done, or None if RETENTION decides."""
        keep = self.spec.keep
        return None if keep is None else max(keep, self.dedupe_seconds)

    @property
    def dedupe_seconds(self) -> int:
        """How long the job keeps its dedupe key once it is done."""
        return dedupe_seconds(self.spec.dedupe_for) if self.claim.dedupe_key else 0
