"""The pool of threads that run handlers. Each keeps its connections until it has long been idle."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from weakref import WeakSet

from ... import clock as clocks
from ...clock import Clock
from ...common import threads
from ...store.vendors.state import Role
from .resources import Resources


class SlotThread:
    #: Each sync handler is called in a copy of this context.
    clean: contextvars.Context

    def __init__(self, clock: Clock, resources: Resources, pool: "SlotThreads") -> None:
        self._clock, self.resources, self._pool = clock, resources, pool
        #: The monotonic time at which the thread was last given back to its pool.
        self.idle_since = 0.0
        #: How many times in a row the thread could get no database connection for a job.
        self.refusals = 0
        # `_calls` holds the work, and `_stays` only wakes the thread (or, with False, ends it).
        # They are separate so that no work is lost if the thread fails just as it wakes.
        self._calls: deque[Callable[[], object]] = deque()
        self._stays: SimpleQueue[bool] = SimpleQueue()
        threads.keep_running("slot", self._serve)

    def submit(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        self._stays.put(True)

    def end(self) -> None:
        self._stays.put(False)

    def _serve(self) -> None:
        clocks.given.set(self._clock)
        self.resources.install()
        self.clean = contextvars.copy_context()
        try:
            while self._calls or self._await_call():
                if self._calls:
                    self._calls.popleft()()
        finally:
            self.resources.close()

    def _await_call(self) -> bool:
        """Wait to be woken, and return False if the thread is to end."""
        seconds = Resources.IDLE_SECONDS
        while True:
            try:
                return self._stays.get(timeout=seconds)
            except Empty:
                seconds = self._pool.end_if_idle(self)


class SlotThreads:
    """A thread pool. The most recently used thread is lent first, so a light load uses few.

    The others end, and close their connections, once they have been idle for a minute.
    """

    _all: WeakSet["SlotThreads"] = WeakSet()

    def __init__(self, clock: Clock, lease: float, role: Role) -> None:
        self._clock, self._lease, self._role = clock, lease, role
        self._idle: list[SlotThread] = []
        self._keeps_idle = True
        self._lock = threading.Lock()
        self._all.add(self)

    def borrow(self) -> SlotThread:
        with self._lock:
            if self._idle:
                return self._idle.pop()
        return SlotThread(self._clock, Resources(self._role, self._lease), self)

    def give_back(self, thread: SlotThread) -> None:
        with self._lock:
            thread.idle_since = time.monotonic()
            if not self._keeps_idle:
                thread.end()
            elif thread.refusals:  # Its last try to connect failed, so lend the others first.
                self._idle.insert(0, thread)
            else:
                self._idle.append(thread)

    def end_if_idle(self, thread: SlotThread) -> float:
        """End the thread if it has been idle too long. Returns the seconds until it asks again."""
        # A thread with nothing to do may be lent, since an async handler keeps it while it awaits.
        # So only a thread in the list may end, and the lock keeps `borrow` from taking it first.
        with self._lock:
            if thread in self._idle:
                if (left := thread.idle_since + Resources.IDLE_SECONDS - time.monotonic()) > 0:
                    return left
                self._idle.remove(thread)
                thread.end()
        return Resources.IDLE_SECONDS

    def keep_none(self) -> None:
        """End the idle threads. From now on, also end each thread when it is given back."""
        with self._lock:
            self._keeps_idle = False
            while self._idle:
                self._idle.pop().end()

    @classmethod
    def free_connections(cls) -> None:
        """Close idle threads' connections, to make room when a background thread cannot connect."""
        for each in list(cls._all):
            with each._lock:
                for thread in each._idle:
                    thread.submit(thread.resources.close)
