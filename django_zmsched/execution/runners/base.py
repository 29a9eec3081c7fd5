"""What a slot, its runners and its source of work expect of one another."""

from typing import TYPE_CHECKING, Any, Protocol

from ..base import Execution

if TYPE_CHECKING:
    from .slots import Slot


class Source(Protocol):
    """A worker's backlog of jobs, or a scheduler's runs."""

    def take(self, wait: bool) -> Execution | None:
        """The next execution. With `wait`, None tells the slot to end."""

    def finish(self, execution: Any) -> None:
        """Take back an execution that has ended, or that could not begin."""


class Runner(Protocol):
    """One way to call handlers. It stops a handler by listening to the execution's signal."""

    def run(self, slot: "Slot") -> None:
        """Call the handler of `slot.current`, count that in `slot.called`, and wait for its end.

        A runner may go on with `slot.finish()` and `slot.take()`, to save the slot's thread the
        trouble. It then leaves in `slot.current` whatever that thread is to see to.
        """
