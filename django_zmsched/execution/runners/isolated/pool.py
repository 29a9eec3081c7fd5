"""The pool of processes for isolated jobs. They start on demand; the last used is lent first."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from django.core.exceptions import ImproperlyConfigured

from ....common import threads
from ....common.health import Problem, Severity, Streak
from ....common.logs import logger
from ....declare import registry
from ....declare.jobspec import JobSpec
from . import messages
from .child import EXIT_HOOKS, Child, Gone
from .program import Program

IDLE_SECONDS = 300.0
START_UP = 120.0
#: The key in `Pool._pauses` that applies to all jobs. Its other keys are job names.
_ANY = ""


class CannotStart(Exception):
    def __init__(self, why: str, output: bytes = b"") -> None:
        super().__init__(why)
        self.output = output.decode(errors="replace")


class Pool:
    def __init__(
        self,
        jobs: Mapping[str, JobSpec],
        lease: float,
        program: Program | None,
        *,
        passes_errors: bool,
    ) -> None:
        self.lease, self._program = lease, program
        self._setup = messages.Setup(_modules_of(jobs) if program else {}, lease, passes_errors)
        self._lock = threading.Lock()
        self._idle: list[Child] = []
        self._lent: set[Child] = set()
        self._leaving: set[threading.Thread] = set()
        self.closing = False
        #: After a process fails to start, we pause before starting another. This maps a job name,
        #: or `_ANY` for all jobs, to the pause's end time, its length, and the error behind it.
        self._pauses: dict[str, tuple[float, float, CannotStart]] = {}
        self._streaks: dict[str, Streak] = {}

    # The following methods are called by the worker threads that run isolated jobs.

    def borrow_idle(self, spec: JobSpec) -> Child | None:
        """Lend an idle child process that can run this job, if there is one."""
        while child := self._take_idle():
            if child.is_silent() and spec.name in child.names and _has_room(child, spec):
                return child
            self.end(child)
        return None

    def borrow_new(self, spec: JobSpec, unwanted: Callable[[], bool]) -> Child | None:
        """Start and lend a child process. Returns None if `unwanted()` turns true meanwhile."""
        if why := self.refusal(spec.name):
            raise why
        try:
            if (child := self._start(unwanted)) is None:
                return None
        except CannotStart as error:
            self._pause(_ANY, error)
            raise
        self._resume(_ANY)
        if spec.name not in child.names:
            self.give_back(child)
            why = CannotStart(f"the code on disk no longer has the job {spec.name}")
            self._pause(spec.name, why)
            raise why
        self._resume(spec.name)
        _has_room(child, spec)
        return child

    def _take_idle(self) -> Child | None:
        with self._lock:
            if not self._idle:
                return None
            self._lent.add(child := self._idle.pop())
            return child

    def _start(self, unwanted: Callable[[], bool]) -> Child | None:
        assert self._program is not None
        try:
            child = Child(self._program)
        except OSError as error:
            raise CannotStart(str(error)) from None
        self._lent.add(child)
        try:
            if self._await_ready(child, unwanted):
                return child
        except BaseException as error:
            self.end(child, 0)
            why = f"it {child.how_it_ended()}" if isinstance(error, Gone) else str(error)
            raise CannotStart(why, child.last_words) from None
        self.end(child, 0)
        return None

    def _await_ready(self, child: Child, unwanted: Callable[[], bool]) -> bool:
        assert self._program is not None
        if self._program.prologue:
            child.send(self._program.prologue)
        child.send(self._setup)
        deadline = time.monotonic() + START_UP
        while (ready := child.receive(0.05)) is None:
            if self.closing or unwanted():
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(f"it was not ready within {START_UP:g} s")
        if not isinstance(ready, messages.Ready) or ready.version != messages.VERSION:
            raise ValueError("another version of django-zmsched is on disk; restart the replica")
        child.names = ready.names
        child.forget_words()
        return True

    def give_back(self, child: Child) -> None:
        with self._lock:
            self._lent.discard(child)
            child.idle_since = time.monotonic()
            self._idle.append(child)
        if self.closing:
            self.end_idle(0)

    def end(self, child: Child, patience: float = EXIT_HOOKS) -> None:
        try:
            child.end(patience)
        finally:
            self._lent.discard(child)

    def _pause(self, name: str, why: CannotStart) -> None:
        if not self.refusal(name):  # Failures during a pause do not lengthen it.
            earlier = self._pauses[name][1] if name in self._pauses else 0.25
            seconds = min(2 * earlier, self.lease / 2)
            self._pauses[name] = time.monotonic() + seconds, seconds, why
            output = f"\n{why.output.rstrip()}" if why.output else ""
            logger.error("No process can be started for an isolated job: %s%s", why, output)
        self._streaks.setdefault(name, Streak(self.lease)).failed(str(why))

    def _resume(self, name: str) -> None:
        self._pauses.pop(name, None)
        self._streaks.pop(name, None)

    # Any thread may call the following methods.

    def refusal(self, name: str) -> CannotStart | None:
        """Return the error that has paused the starting of processes for this job, if any."""
        for each in (name, *([] if self._idle else [_ANY])):
            if (pause := self._pauses.get(each)) and time.monotonic() < pause[0]:
                return CannotStart(str(pause[2]), pause[2].output.encode())
        return None

    def paused_for(self) -> float:
        """Return the seconds until a pause in starting processes ends, or infinity if none."""
        now, pauses = time.monotonic(), list(self._pauses.values())
        return min((until - now for until, _, _ in pauses if until > now), default=math.inf)

    def last_failure(self) -> str | None:
        return next((str(why) for _, _, why in list(self._pauses.values())), None)

    def problems(self) -> Iterator[Problem]:
        for streak in list(self._streaks.values()):
            if why := streak.lasting():
                text = f"no process can be started for an isolated job: {why}"
                yield Problem(Severity.STALLED, text)

    def end_idle(self, seconds: float | None = None) -> None:
        """End the child processes that have been idle for `seconds`, without waiting for them."""
        since = time.monotonic() - (IDLE_SECONDS if seconds is None else seconds)
        with self._lock:
            self._leaving = {each for each in self._leaving if each.is_alive()}
            while self._idle and self._idle[0].idle_since <= since:
                self._leaving.add(threads.run_once("child", self._idle.pop(0).end))

    def keep_none(self) -> None:
        self.closing = True
        self.end_idle(0)

    def close(self) -> None:
        """End all child processes.

        Call this before releasing their jobs. Otherwise another replica could start a job that is
        still running here.
        """
        self.keep_none()
        deadline = time.monotonic() + EXIT_HOOKS + 1
        for child in list(self._lent):
            child.kill()
        while time.monotonic() < deadline and (
            self._lent or any(each.is_alive() for each in list(self._leaving))
        ):
            time.sleep(0.005)


def _has_room(child: Child, spec: JobSpec) -> bool:
    """Whether the process is likely to stay within the job's `max_memory` if it runs the job.

    We assume that its memory, including any leaks so far, grows by as much as it did last time.
    """
    if spec.max_memory is None:
        return True
    before, child.megabytes_before = child.megabytes_before, child.megabytes(spec.max_memory / 2)
    used = child.megabytes_before
    return used + max(0, used - (before or used)) <= spec.max_memory


def _modules_of(jobs: Mapping[str, JobSpec]) -> dict[str, str]:
    """Map each isolated job that autodiscovery does not find to the module that declares it.

    Raises `ImproperlyConfigured` if a child process could not import such a job.
    """
    modules = {}
    for spec in jobs.values():
        is_ours = spec.may_be_isolated and not spec.handler.adapter.pool
        if is_ours and registry.project().jobs.get(spec.name) is not spec:
            module = modules[spec.name] = getattr(spec.handler.function, "__module__", "__main__")
            found = registry.Registry([sys.modules[module]] if module in sys.modules else [])
            if module == "__main__" or found.jobs.get(spec.name) is not spec:
                raise ImproperlyConfigured(
                    f"{spec.name}: an isolated job runs in a new process, which has to import it; "
                    "declare it at the top level of a module, and not in a script or a function"
                )
    return modules
