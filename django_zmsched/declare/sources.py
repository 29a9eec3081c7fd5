"""Jobs that another library declares, and that no module of ours shows."""

from collections.abc import Iterable
from typing import Protocol


class Source(Protocol):
    def declarations(self, warnings: list[str]) -> Iterable[object]:
        """What it cannot honour, it adds to `warnings`."""

    def worker_starts(self, *, isolated: bool) -> None:
        """`isolated` says that this process is a child of the worker."""

    def worker_stops(self, *, isolated: bool) -> None: ...


installed: list[Source] = []
