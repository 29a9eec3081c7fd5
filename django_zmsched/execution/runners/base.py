"""What a slot, its runners and its source of work expect of one another."""

from typing import TYPE_CHECKING, Any, Protocol

from ..base import Execution

if TYPE_CHECKING:
    from .slots import Slot


class Source(Protocol):
    """A worker's backlog of jobs, or a scheduler's runs. When it has more, it calls `fill()`."""

    def has_waiting(self) -> bool: ...

    def take(self) -> Execution | None: ...

    def finish(self, execution: Any) -> None:
        """Take back an execution that has ended, or that could not begin."""


class Runner(Protocol):
    """One way to call handlers. It stops a handler by listening to the execution's signal."""

    def run(self, slot: "Slot") -> bool:
        """Call the handler of `slot.current`, and count that in `slot.called`.

        Returns whether the handler has ended. If not, the slot is the runner's until that calls
        `slot.go_on()`, and meanwhile it may `finish()` and `take()` more.
        """
