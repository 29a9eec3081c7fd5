"""What slots expect of their owner: a worker's crew, or a scheduler's pool."""

from collections.abc import Callable
from typing import Any, Protocol

from ..base import Execution, Runner


class Source(Protocol):
    """The executions that wait for a slot. Whoever adds one then calls `Slots.fill()`."""

    def has_waiting(self) -> bool: ...

    def take(self) -> Execution | None: ...


#: Sees one execution through with a runner, or without one if its handler has been called already.
Work = Callable[[Any, Runner | None], object]
