"""Worker slots. Each runs one handler at a time, and borrows a thread only when it needs one."""

import random
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, Protocol

from ...clock import Clock
from ...common.health import Problem, Severity, hang_limit
from ...common.logs import logger
from ...store.vendors.state import Role
from ..base import Execution, Runner
from ..calls import call_sync
from ..context import abort
from .event_loop import EventLoopRunner, SharedLoop
from .resources import Resources
from .slot_threads import SlotThread, SlotThreads

#: A function that runs a job or schedule with the given runner, and records how it ended. If the
#: runner is None, the function only records, and does not call the handler.
Work = Callable[[Any, Runner | None], object]


class Source(Protocol):
    """A queue of handler runs that wait for a free slot. After adding one, call `Slots.fill()`."""

    def has_waiting(self) -> bool: ...
    def take(self) -> Execution | None: ...


class Slot:
    """A place in which one handler runs at a time.

    At any moment a slot is free, working in a thread, or working on the event loop. Only one thread
    uses it at a time, so it needs no lock. In a thread, the slot is the handler's `Runner`.
    """

    def __init__(self, slots: "Slots") -> None:
        self._slots, self._source, self._work = slots, slots.source, slots.work
        #: The job or schedule run that the slot is working on, or None between them.
        self.current: Execution | None = None
        self.taken_at = 0.0
        self.thread: SlotThread | None = None
        self.called = 0

    def take(self) -> Execution | None:
        execution = self._source.take()
        self.taken_at, self.current = time.monotonic(), execution
        return execution

    def see_through(self, runner: Runner | None) -> bool:
        """Run and record the current job or schedule, then drop it. Returns whether it failed."""
        execution = self.current
        assert execution is not None
        self._work(execution, runner)
        # The error is dropped too, since its traceback keeps the handler's locals alive.
        self.current, failed, execution.error = None, execution.error is not None, None
        return failed

    def start(self, execution: Execution) -> bool:
        if execution.isolated:  # It runs in a child process, which makes its own connection.
            return execution.process_runner.start(execution)
        assert self.thread is not None
        return self.thread.resources.prepare(execution)

    def call(self, execution: Execution) -> None:
        self.called += execution.job_count
        if execution.isolated:
            execution.process_runner.call(execution)
            self.called -= execution.began is None
        else:
            assert self.thread is not None
            self.thread.clean.copy().run(call_sync, execution)

    def clean_up(self, execution: Execution) -> None:
        assert self.thread is not None
        if execution.lacks_connection:
            # Clear the flag, since a schedule retries with this same object and may then connect.
            execution.lacks_connection = False
            # The slot is about to back off. Say so before its job is requeued, so that the worker
            # does not count the slot as free and claim another job for it.
            self._slots.resting.add(self)
        else:
            execution.error = self.thread.resources.after_handler(execution.error)

    def needs_thread(self) -> bool:
        """Whether the slot has to borrow a thread before the current execution can start."""
        execution = self.current
        assert execution is not None
        return not _is_awaited(execution) or execution.records_start or Resources.are_scarce()

    def borrow_thread(self) -> SlotThread:
        self.thread = self.thread or self._slots.threads.borrow()
        return self.thread

    def _give_back_thread(self) -> None:
        if thread := self.thread:
            self.thread = None
            self._slots.threads.give_back(thread)

    def go_on(self) -> bool:
        """Continue the slot's work in a thread, or free the slot if it has nothing left to do.

        Returns False if no thread could be started.
        """
        if self.current is None and self.thread is None:
            self._slots.release(self)
            return True
        try:
            self.borrow_thread().submit(self._serve)
        except Exception as error:  # The process may have reached its limit of threads.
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
            thread.submit(self._serve)  # This runs once the failed thread has been restarted.
            self._give_up_current(error)
            raise
        self._give_back_thread()
        self._slots.release(self)

    def _run_in_a_row(self, thread: SlotThread) -> bool:
        """Run handlers in this thread until none is waiting, and return True.

        If an async handler comes up, move the slot to the event loop and return False instead.
        """
        while execution := self.current or self.take():
            refusals, thread.refusals = thread.refusals, 0
            if not _is_awaited(execution):
                failed = self.see_through(self)
            elif execution.began is None and self.start(execution):
                # If connections are scarce, keep the thread, so that the handler has its
                # connection.
                if not Resources.are_scarce():
                    self._give_back_thread()
                self._slots.on_event_loop.run([self])
                return False
            else:  # The async handler is back from the event loop, or could not be started.
                self.clean_up(execution)
                failed = self.see_through(None)
            if self in self._slots.resting:
                thread.refusals = refusals + 1
                self._rest(thread.refusals)
            elif failed:
                # After a failure, `on_error` or a signal receiver may have run queries, so reset
                # the connections again.
                thread.resources.after_handler(None)
        return True

    def _rest(self, refusals: int) -> None:
        """Back off after a refused connection, leaving the work to slots that have one."""
        longest = min(0.1 * 2 ** min(refusals, 8), self._slots.lease / 6, 5)
        time.sleep(longest * random.uniform(0.5, 1))
        self._slots.resting.discard(self)

    def _give_up_current(self, error: BaseException) -> None:
        """Record the current run as ended after our own code raised, so that it does not hang."""
        self._slots.resting.discard(self)
        execution, self.current = self.current, None
        if execution is None:
            return
        if execution.began and not execution.ended:
            execution.error, execution.ended = error, time.monotonic()
        try:
            self._work(execution, None)
        finally:
            abort(execution.signal, "shutdown")  # Stop an async handler that may still be running.


def _is_awaited(execution: Execution) -> bool:
    """Whether the execution's handler runs on this process's event loop."""
    return execution.handler.is_async and not execution.isolated


class Slots:
    """A pool of worker slots. Each takes handler runs from `source`, and passes them to `work`."""

    def __init__(self, source: Source, work: Work, clock: Clock, lease: float, role: Role) -> None:
        self.source, self.work, self.lease = source, work, lease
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
        """Give the waiting handler runs to the free slots. Any thread may call this.

        No lock is needed: adding work and freeing a slot both end in this call, so none is missed.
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
                self.on_event_loop.run(threadless)

    def release(self, slot: Slot, *, fill: bool = True) -> None:
        self._free.append(slot)
        if fill:
            self.fill()

    def current(self) -> list[Execution]:
        return [execution for slot in self._slots if (execution := slot.current)]

    def started(self) -> int:
        return sum(map(attrgetter("called"), self._slots))

    def problems(self) -> Iterator[Problem]:
        """Report slots stuck before or after a handler. The handler itself may take any time."""
        now, limit, awaiting = time.monotonic(), hang_limit(self.lease), 0
        for slot in self._slots:
            if (execution := slot.current) is None:
                continue
            awaiting += _is_awaited(execution)
            # Skip isolated jobs, since the start of their process has a timeout of its own.
            if execution.began is None and not execution.isolated and now - slot.taken_at > limit:
                yield Problem(Severity.HUNG, f"a slot hangs before the start of {execution.name}")
            elif execution.ended and now - execution.ended > limit:
                yield Problem(Severity.HUNG, f"a slot hangs after the end of {execution.name}")
        # A blocked event loop is a problem only if a second async handler is waiting on it.
        if awaiting > 1 and SharedLoop.get().blocked_for() > limit:
            yield Problem(Severity.HUNG, "an async handler blocks the event loop")
