"""What a worker tells the store about a claimed job. `jobs.applying` writes it to the row."""

from dataclasses import dataclass
from datetime import timedelta

from ..declare.adapters import Revision
from ..declare.jobspec import JobSpec
from ..declare.prepared import dedupe_seconds
from .records import Call, Claim, Failure, Patience, Wait


@dataclass(frozen=True)
class Done:
    """The handler has returned."""

    word = "done"


@dataclass(frozen=True)
class Marked:
    """The marker has made the job done. What the handler returned after it may be left to add."""

    word = "done"
    is_complete: bool


@dataclass(frozen=True)
class Overdue:
    """The handler is past its timeout and still runs, so the job keeps its claim for now."""

    word = "overdue"


@dataclass(frozen=True)
class Retried:
    word = "retry"
    delay: timedelta
    revision: Revision | None = None


@dataclass(frozen=True)
class Snoozed:
    word = "snoozed"
    delay: timedelta
    revision: Revision | None = None


@dataclass(frozen=True)
class Suspended:
    """The workflow waits for a time, an event or its children."""

    word = "waiting"
    wait: Wait


@dataclass(frozen=True)
class Dead:
    word = "dead"
    reason: str
    #: The workflow call whose stored failure the handler did not catch.
    failed_call: Call | None = None


@dataclass(frozen=True)
class Rejected:
    """The handler raised an error that the job `throws`."""

    word = "rejected"
    failed_call: Call | None = None


@dataclass(frozen=True)
class Expired:
    """The job was not started in time."""

    word = "expired"


@dataclass(frozen=True)
class SetBack:
    """The handler was cut short through no fault of its own, and the job runs again."""

    word = "handed-back"
    cause: Failure
    patience: Patience


@dataclass(frozen=True)
class HandedBack:
    """The handler was never called, and the job keeps its place in line."""

    word = "unstarted"
    #: Why no child process could be started for it, if that was the reason.
    no_process: Failure | None = None


@dataclass(frozen=True)
class Deferred:
    """The job has to run alone, and this replica is too busy for that."""

    word = "deferred"
    delay: timedelta


@dataclass(frozen=True)
class Refiled:
    """The job belongs under another key of a limit than the one that it was stored with."""

    word = "refiled"
    limit_key: str


@dataclass(frozen=True)
class Published:
    """The broker has accepted the job's message."""

    word = "published"


@dataclass(frozen=True)
class NotPublished:
    word = "not-published"
    error_type: str


#: Where a job goes next. Its `word` is what the metrics and the logs call that.
Fate = (
    Done
    | Marked
    | Overdue
    | Retried
    | Snoozed
    | Suspended
    | Dead
    | Rejected
    | Expired
    | SetBack
    | HandedBack
    | Deferred
    | Refiled
    | Published
    | NotPublished
)
DONE, HANDED_BACK = Done(), HandedBack()


@dataclass(slots=True)  # It is not frozen only because that would be slow to make.
class Transition:
    """All that is to be stored about one attempt. It applies only while its claim stands."""

    claim: Claim
    spec: JobSpec
    fate: Fate
    result_json: str | None = None
    progress_json: str | None = None
    detail_json: str | None = None
    #: How long the handler took, if it has ended.
    seconds: float | None = None
    #: The error that spends an attempt, and whether that is the job's timeout.
    failure: Failure | None = None
    timed_out: bool = False
    #: Whether the handler ignored its abort, so that its process was killed.
    killed: bool = False
    #: Whether the handler was told that its claim was gone.
    lost_claim: bool = False

    @property
    def dedupe_seconds(self) -> int:
        """How long the job keeps its dedupe key once it is done."""
        return dedupe_seconds(self.spec.dedupe_for) if self.claim.dedupe_key else 0
