"""Defines the only hooks by which another library's tasks, such as Celery's, run as our jobs.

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
    """New arguments and options for a job's next run.

    A retry that carries a revision goes ahead even if the job has no attempts left.
    """

    payload_json: str
    queue: str
    priority: int
    options: StoredOptions


@dataclass(frozen=True)
class WorkerPool:
    """The settings of another library's worker, such as Celery's, which we imitate for its tasks.

    Those tasks run in a pool separate from our own jobs. In it, a child process is reused after its
    job fails, but not after its job is aborted.
    """

    size: int
    #: A child process is replaced after this many jobs, or when its memory exceeds this size.
    jobs_per_child: int | None = None
    kilobytes_per_child: int | None = None
    #: The start-up banner shows the library's name, and the queues its worker serves by default.
    library: str = ""
    usual_queues: frozenset[str] = frozenset()


class Adapter:
    """Holds the rules for one task of another library. The defaults are an ordinary job's.

    An adapter may also store its own options in `StoredOptions.others`, and set `Prepared.task_id`.
    """

    #: If set, the task runs with this worker's concurrency and rules for replacing processes.
    pool: WorkerPool | None = None
    #: Whether a job whose process dies is run again without spending an attempt.
    outlives_process = False
    #: Whether the task's schedules fire even while their last job is unfinished.
    overlaps = False
    #: Whether the task's schedules may have intervals above `LONGEST_INTERVAL`.
    takes_any_interval = False
    #: Returns a context manager to run the handler in. It is entered last, inside those of the
    #: middleware.
    around: Callable[[Any], AbstractContextManager[object]] | None = None
    #: The task's own function, by whose parameters a payload is read that an operator has typed.
    function: Callable[..., Any] | None = None
    #: The classes beyond JSON's whose instances reach the task as they were sent.
    carries: tuple[type, ...] = ()

    #: Turns the stored payload into the arguments.
    decode: Callable[[str], Any] = staticmethod(payloads.decode)

    def check(self, arguments: dict[str, Any]) -> None:
        """Raise `InvalidPayload` if the task cannot take these arguments."""

    def options_for(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return enqueue options, such as the queue, that the task derives from `arguments`."""
        return {}

    def revision(self, asked: BaseException) -> Revision | None:
        """Return any new arguments and options carried by `asked`, a `Retry` or `Snooze`."""
        return None

    def starts_paused(self, schedule: str) -> bool:
        """Whether to create this schedule paused, because the old scheduler had it disabled."""
        return False


UNADAPTED = Adapter()


class Library(Protocol):
    def declarations(self, warnings: list[str], *, thorough: bool) -> Iterable[object]:
        """Return the library's tasks as jobs, and add each unsupported feature to `warnings`.

        With `thorough`, first import all that the library's worker would. Web processes skip that.
        """

    def worker_initializes(self, *, isolated: bool) -> None:
        """Run the set-up that may still declare jobs. `isolated` is true in a child process."""

    def worker_starts(self) -> None:
        """Run the library's start-up hooks, first doing `worker_initializes` if it has not run."""

    def worker_winds_down(self) -> None:
        """Tell the library that the worker takes no more jobs. Some may still be running."""

    def worker_stops(self) -> None: ...


libraries: list[Library] = []
