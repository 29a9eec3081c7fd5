"""Jobs that another library declares, and that no module of ours shows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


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


class Source(Protocol):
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


installed: list[Source] = []
