"""A slot sees one execution at a time through. It borrows a thread for as long as it needs one."""

import random
import time
from collections.abc import Iterator
from operator import attrgetter

from ...clock import Clock
from ...common.logs import logger
from ...store.connections import Role
from ..base import Execution
from ..context import abort
from .base import Runner, Source
from .event_loop import EventLoopRunner, SharedLoop
from .resources import Resources
from .slot_threads import SlotThread, SlotThreads


class Slot:
    """It is free, in a thread, or on the event loop. Only that changes it, and anyone may read."""

    def __init__(self, slots: "Slots") -> None:
        self._slots, self._source = slots, slots.source
        #: From when it is taken until its source has it back.
        self.current: Execution | None = None
        self.taken_at = 0.0
        self.thread: SlotThread | None = None
        #: How many handlers its runners have called.
        self.called = 0

    def take(self) -> Execution | None:
        execution = self._source.take()
        self.taken_at, self.current = time.monotonic(), execution
        return execution

    def finish(self) -> None:
        execution = self.current
        assert execution is not None
        self._source.finish(execution)
        self.current = None
        execution.error = None  # Its traceback holds the handler's locals.

    def needs_thread(self) -> bool:
        """Before the current execution can start."""
        execution = self.current
        assert execution is not None
        awaited_here = execution.handler.is_async and not execution.isolated
        return not awaited_here or execution.records_start or Resources.are_scarce()

    def borrow_thread(self) -> SlotThread:
        self.thread = self.thread or self._slots.threads.borrow()
        return self.thread

    def _give_back_thread(self) -> None:
        if thread := self.thread:
            self.thread = None
            self._slots.threads.give_back(thread)

    def go_on(self) -> bool:
        """Have a thread see to what the slot holds, or set it free. False if there is no thread."""
        if self.current is None and self.thread is None:
            self._slots.release(self)
            return True
        try:
            self.borrow_thread().submit(self._serve)
        except Exception as error:  # The process may have all the threads that it can get.
            logger.exception("A slot could not get a thread")
            self._give_up_current(error)
            self._slots.release(self, fill=False)
            return False
        return True

    def _serve(self) -> None:
        thread = self.borrow_thread()
        try:
            if not self._run_in_a_row(thread):
                return
        except BaseException as error:
            thread.submit(self._serve)  # For when the thread has been started again.
            self._give_up_current(error)
            raise
        self._give_back_thread()
        self._slots.release(self)

    def _run_in_a_row(self, thread: SlotThread) -> bool:
        """Until the source has no more. False if a runner has taken the slot over instead."""
        resources = thread.resources
        while execution := self.current or self.take():
            if execution.began is None:
                # Cleared first, since an async handler's slot gives the thread back in `_prepare`.
                refusals, thread.refusals = thread.refusals, 0
                runner = self._prepare(execution, thread)
                if runner and not runner.run(self):
                    return False
                if execution.lacks_connection:
                    thread.refusals = refusals + 1
                    self._hand_back_and_rest(thread.refusals)
                    continue
            error = execution.error = resources.after_handler(execution.error)
            self.finish()
            if error is not None:  # The observers of a failure may have queried too.
                resources.after_handler(None)
        return True

    def _prepare(self, execution: Execution, thread: SlotThread) -> Runner | None:
        """Its runner, unless it cannot start."""
        if execution.isolated:  # Its child prepares it, so that we need no connection.
            return self._slots.in_processes
        if not thread.resources.prepare(execution):
            return None
        if not execution.handler.is_async:
            return thread.runner
        if not Resources.are_scarce():  # Or it keeps the thread that is known to be connected.
            self._give_back_thread()
        return self._slots.on_event_loop

    def _hand_back_and_rest(self, refusals: int) -> None:
        """Meanwhile the slots that have a connection do the work, and less is claimed."""
        self._slots.resting.add(self)
        try:
            self.finish()
            longest = min(0.1 * 2 ** min(refusals, 8), self._slots.lease / 6, 5)
            time.sleep(longest * random.uniform(0.5, 1))
        finally:
            self._slots.resting.discard(self)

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

    def __init__(
        self,
        source: Source,
        clock: Clock,
        lease: float,
        role: Role,
        in_processes: Runner | None = None,
    ) -> None:
        self.source, self.lease, self.in_processes = source, lease, in_processes
        self.threads, self.on_event_loop = SlotThreads(clock, lease, role), EventLoopRunner(clock)
        self.resting: set[Slot] = set()
        self._slots: list[Slot] = []
        self._free: list[Slot] = []

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, count: int = 1) -> None:
        new = [Slot(self) for _ in range(count)]
        self._slots += new
        self._free += new

    def fill(self) -> None:
        """Give what waits to the free slots. Any thread may call it.

        It needs no lock: whoever adds work, or frees a slot, looks for the other afterwards.
        """
        threadless = []
        try:
            while self.source.has_waiting():
                try:
                    slot = self._free.pop()
                except IndexError:
                    return
                if not slot.take():
                    self._free.append(slot)
                elif not slot.needs_thread():
                    threadless.append(slot)
                elif not slot.go_on():
                    return
        finally:
            if threadless:
                self.on_event_loop.run_all(threadless)

    def release(self, slot: Slot, *, fill: bool = True) -> None:
        self._free.append(slot)
        if fill:
            self.fill()

    def current(self) -> list[Execution]:
        return [execution for slot in self._slots if (execution := slot.current)]

    def started(self) -> int:
        return sum(map(attrgetter("called"), self._slots))

    def stalls(self, limit: float) -> Iterator[str]:
        """A handler may take as long as it likes. What comes before and after it may not."""
        now, awaiting = time.monotonic(), 0
        for slot in self._slots:
            if (execution := slot.current) is None:
                continue
            awaiting += execution.handler.is_async and not execution.isolated
            # A child that is starting has a limit of its own.
            if execution.began is None and not execution.isolated and now - slot.taken_at > limit:
                yield f"a slot hangs before the start of {execution.name}"
            elif execution.ended and now - execution.ended > limit:
                yield f"a slot hangs after the end of {execution.name}"
        # One handler that blocks the loop is only slow. It does harm once another waits for it.
        if awaiting > 1 and SharedLoop.get().blocked_for() > limit:
            yield "an async handler blocks the event loop"
