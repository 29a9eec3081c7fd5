"""A slot is a thread that sees one execution at a time through, and keeps its connections."""

import random
import time
from collections.abc import Iterator
from functools import partial

from ... import clock as clocks
from ...clock import Clock
from ...common import threads
from ...store.connections import Role
from ..base import Execution
from ..context import abort
from .base import Runner, Source
from .event_loop import EventLoopRunner, SharedLoop
from .resources import Resources
from .thread import ThreadRunner


class Slot:
    """Only its own thread, and its runners, change it. Any thread may read it."""

    resources: Resources

    def __init__(self, source: Source, clock: Clock, lease: float, role: Role) -> None:
        self._source, self._clock, self._lease, self._role = source, clock, lease, role
        #: From when it is taken until its source has it back.
        self.current: Execution | None = None
        self.taken_at = 0.0
        #: How many handlers its runners have called.
        self.called = 0
        self.resting = False
        self.thread = threads.keep_running("slot", self._serve)

    def take(self, wait: bool) -> Execution | None:
        execution = self._source.take(wait)
        self.taken_at, self.current = time.monotonic(), execution
        return execution

    def finish(self) -> None:
        execution = self.current
        assert execution is not None
        self._source.finish(execution)
        self.current = None
        execution.error = None  # Its traceback holds the handler's locals.

    def _serve(self) -> None:
        clocks.given.set(self._clock)
        resources = self.resources = Resources(self._role, self._lease)
        in_thread, on_event_loop = ThreadRunner(), EventLoopRunner()
        refusals = 0
        try:
            while execution := self.current or self.take(wait=True):
                needs_database = execution.atomic or execution.records_start
                if not resources.before_handler(needs_database=needs_database):
                    self._hand_back_and_rest(refusals := refusals + 1)
                    continue
                refusals = 0
                if not execution.records_start or execution.record_start():
                    runner: Runner = on_event_loop if execution.handler.is_async else in_thread
                    runner.run(self)
                    if (execution := self.current) is None or execution.began is None:
                        continue
                error = execution.error = resources.after_handler(execution.error)
                self.finish()
                if error is not None:  # The observers of a failure may have queried too.
                    resources.after_handler(None)
        except BaseException as error:
            self._give_up_current(error)
            raise
        finally:
            resources.close()

    def _hand_back_and_rest(self, refusals: int) -> None:
        """Meanwhile the slots that have a connection do the work, and less is claimed."""
        self.resting = True
        try:
            self.finish()
            time.sleep(
                min(0.1 * 2 ** min(refusals, 8), self._lease / 6, 5) * random.uniform(0.5, 1)
            )
        finally:
            self.resting = False

    def _give_up_current(self, error: BaseException) -> None:
        """Our own code has raised. What the slot held must not be left without an end."""
        execution, self.current = self.current, None
        if execution is None:
            return
        if execution.began and not execution.ended:
            execution.error, execution.ended = error, time.monotonic()
        try:
            self._source.finish(execution)
        finally:
            abort(execution.signal, "shutdown")  # An async handler may still be on the event loop.


class Slots:
    """The slots of one source."""

    def __init__(self, source: Source, clock: Clock, lease: float, role: Role) -> None:
        self._new = partial(Slot, source, clock, lease, role)
        self._slots: list[Slot] = []

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, count: int = 1) -> None:
        """Also forgets the slots that have ended. Call it from one thread at a time."""
        self._slots = [slot for slot in self._slots if slot.thread.is_alive()]
        for _ in range(count):
            self._slots.append(self._new())

    def current(self) -> list[Execution]:
        return [execution for slot in self._slots if (execution := slot.current)]

    def resting(self) -> int:
        return sum(slot.resting for slot in self._slots)

    def started(self) -> int:
        return sum(slot.called for slot in self._slots)

    def stalls(self, limit: float) -> Iterator[str]:
        """A handler may take as long as it likes. What comes before and after it may not."""
        now, awaiting = time.monotonic(), 0
        for slot in self._slots:
            if (execution := slot.current) is None:
                continue
            awaiting += execution.handler.is_async
            if execution.began is None and now - slot.taken_at > limit:
                yield f"a slot hangs before the start of {execution.name}"
            elif execution.ended and now - execution.ended > limit:
                yield f"a slot hangs after the end of {execution.name}"
        # One handler that blocks the loop is only slow. It does harm once another waits for it.
        if awaiting > 1 and SharedLoop.get().blocked_for() > limit:
            yield "an async handler blocks the event loop"
