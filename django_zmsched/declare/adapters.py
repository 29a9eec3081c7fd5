"""All that another library's tasks may change about jobs. The core has no other hook for them.

An `Adapter` has the rules of one task. A `Library` finds its tasks, and follows a worker's life.
`contrib.celery` has both, and the backend for `django.tasks` has an adapter.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .. import payloads
from .stored_options import StoredOptions


class Revision(NamedTuple):
    """What a job is to be in its next run. A retry with a revision is granted one more attempt."""

    payload_json: str
    queue: str
    priority: int
    options: StoredOptions


@dataclass(frozen=True)
class WorkerPool:
    """The worker that another library would run its tasks in. Their jobs follow its rules.

    They have slots of their own. A child outlives their failures, and an abort makes it exit.
    """

    size: int
    #: A child is replaced once it has run so many jobs, or uses more kilobytes than this.
    jobs_per_child: int | None = None
    kilobytes_per_child: int | None = None
    #: For the banner: whose tasks these are, and the queues that its worker would serve unasked.
    library: str = ""
    usual_queues: frozenset[str] = frozenset()


class Adapter:
    """These defaults are the rules of an ordinary job.

    An adapter may also keep options in `StoredOptions.others`, and give a job a `task_id`.
    """

    #: The worker whose size and child processes the task keeps to.
    pool: WorkerPool | None = None
    #: Whether a run whose process dies is a setback, and so spends no attempt.
    outlives_process = False
    #: Whether the task's schedules fire even while their last job is unfinished.
    overlaps = False
    #: Whether its schedules may have intervals above `LONGEST_INTERVAL`.
    takes_any_interval = False
    #: It is entered with the context, like a middleware's `around` and inside all of those.
    around: Callable[[Any], AbstractContextManager[object]] | None = None

    def decode(self, payload_json: str) -> Any:
        return payloads.decode(payload_json)

    def check(self, arguments: dict[str, Any]) -> None:
        """Raise `InvalidPayload` if the task cannot take these arguments."""

    def options_for(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the options of an enqueue that follow from its arguments."""
        return {}

    def revision(self, asked: BaseException) -> Revision | None:
        """Return what the task's `Retry` or `Snooze` changes for the next run, if anything."""
        return None

    def starts_paused(self, schedule: str) -> bool:
        """Whether another scheduler had turned this schedule off. Only a new row asks."""
        return False


UNADAPTED = Adapter()


class Library(Protocol):
    def declarations(self, warnings: list[str], *, thorough: bool) -> Iterable[object]:
        """Return its jobs, and add to `warnings` what it cannot honour.

        If `thorough`, it imports all that its own worker would, which a web process has no use for.
        """

    def worker_initializes(self, *, isolated: bool) -> None:
        """Run the set-up that may still declare jobs. `isolated` says that this is a child."""

    def worker_starts(self) -> None:
        """It initializes first if that was left out, as it is for a `Worker` in a program."""

    def worker_winds_down(self) -> None:
        """The worker takes no more jobs, and some may still be running."""

    def worker_stops(self) -> None: ...


libraries: list[Library] = []
