"""Defines all that another library's tasks may change about jobs. The core has no other hook.

An `Adapter` has the rules of one task. A `Library` finds its tasks, and is told when a worker
starts and stops. `contrib.celery` has both, and the backend for `django.tasks` has an adapter.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .. import payloads
from .stored_options import StoredOptions


class Revision(NamedTuple):
    """New arguments and options for a job's next run. A retry with them gets an extra attempt."""

    payload_json: str
    queue: str
    priority: int
    options: StoredOptions


@dataclass(frozen=True)
class WorkerPool:
    """Describes another library's worker, such as Celery's, for its tasks' jobs to imitate.

    They get their own slots. A child process survives a task's failure, and exits on an abort.
    """

    size: int
    #: A child is replaced once it has run so many jobs, or uses more kilobytes than this.
    jobs_per_child: int | None = None
    kilobytes_per_child: int | None = None
    #: The start-up banner shows the library's name, and the queues its worker serves by default.
    library: str = ""
    usual_queues: frozenset[str] = frozenset()


class Adapter:
    """Holds the rules for one task of another library. The defaults are an ordinary job's.

    An adapter may also keep options in `StoredOptions.others`, and give a job a `task_id`.
    """

    #: The task keeps to this worker's size and to its rules for child processes.
    pool: WorkerPool | None = None
    #: Whether a job whose process dies is run again without spending an attempt.
    outlives_process = False
    #: Whether the task's schedules fire even while their last job is unfinished.
    overlaps = False
    #: Whether the task's schedules may have intervals above `LONGEST_INTERVAL`.
    takes_any_interval = False
    #: This wraps the handler's call, like a middleware's `around` and inside all of those.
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
        """Whether another scheduler had turned this schedule off. Asked when its row is created."""
        return False


UNADAPTED = Adapter()


class Library(Protocol):
    def declarations(self, warnings: list[str], *, thorough: bool) -> Iterable[object]:
        """Return the library's jobs, and add to `warnings` what cannot be honoured.

        If `thorough`, import all that the library's own worker would. A web process need not.
        """

    def worker_initializes(self, *, isolated: bool) -> None:
        """Run the set-up that may still declare jobs. `isolated` is true in a child process."""

    def worker_starts(self) -> None:
        """Run the start-up hooks, after `worker_initializes` if nobody has called that yet."""

    def worker_winds_down(self) -> None:
        """Tell the library that the worker takes no more jobs. Some may still be running."""

    def worker_stops(self) -> None: ...


libraries: list[Library] = []
