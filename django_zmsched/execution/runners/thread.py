import contextvars
from typing import TYPE_CHECKING

from ..calls import call_sync

if TYPE_CHECKING:
    from .slots import Slot


class ThreadRunner:
    """Calls a sync handler in its slot's own thread."""

    def __init__(self) -> None:
        self._clean = contextvars.copy_context()

    def run(self, slot: "Slot") -> bool:
        assert slot.current is not None
        slot.called += 1
        self._clean.copy().run(call_sync, slot.current)
        return True
