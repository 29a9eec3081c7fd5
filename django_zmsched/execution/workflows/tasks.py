"""Follows the tasks that an async handler starts, and gives each the same id in every run."""

import asyncio
import hashlib
import secrets
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from ... import compat
from ...common import current

Task = asyncio.Task[Any]

#: The run and the call of the step that this code is inside. Its tasks are its own affair.
inside: ContextVar[tuple[Any, Any] | None] = ContextVar("zmsched_step", default=None)
#: A task that is blocked in one of these waits for other tasks, and not for the outside world.
_BETWEEN_TASKS = ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks")
#: A job that starts tasks all day must not keep them all.
_MOST_REMEMBERED = 100_000


class Branch:
    """One task. It is known by its parent, its function, and how many like it came before."""

    #: Whether it has made a call; and one that it had not made in an earlier run.
    has_called = has_strayed = False

    def __init__(self, family: "Family", parent: "Branch | None", place: str) -> None:
        self.family, self.parent, self._place = family, parent, place
        self.started: Counter[str] = Counter()

    @cached_property
    def id(self) -> str:
        """A stored format."""
        if self.parent is None:
            return ""
        return hashlib.sha256(f"{self.parent.id}/{self._place}".encode()).hexdigest()[:16]

    def descends_from(self, other: "Branch") -> bool:
        return self.parent is not None and (
            self.parent is other or self.parent.descends_from(other)
        )


class Family:
    """A handler's own task, and those that descend from it."""

    def __init__(self, main: Task) -> None:
        self.main, self.root = main, Branch(self, None, "")
        self.live = {main: self.root}
        #: Called with each task that has ended, before anything that awaits it.
        self.on_end: Callable[[Task], object] = lambda task: None
        self._by_id = {"": self.root}
        self._unindexed: deque[Branch] = deque(maxlen=_MOST_REMEMBERED)

    def add(self, task: Task, parent: Branch, function: str) -> None:
        parent.started[function] += 1
        branch = Branch(self, parent, f"{function}#{parent.started[function]}")
        self.live[task] = _branches[task] = branch
        self._unindexed.append(branch)
        task.add_done_callback(self._remove)

    def _remove(self, task: Task) -> None:
        del self.live[task]
        _branches.pop(task, None)
        self.on_end(task)

    def find(self, id: str) -> Branch | None:
        """Return the branch with this id, if this run has started it."""
        while self._unindexed:
            branch = self._unindexed.popleft()
            self._by_id[branch.id] = branch
        return self._by_id.get(id)

    def is_busy(self, task: Task) -> bool:
        """Whether a task can go on by itself, and does not just wait for its siblings."""
        if (future := compat.awaited_future(task)) is None:
            return True
        if all(each.done() or each in self.live for each in compat.gathered(future)):
            return False
        *_, (module, function) = _stack(task)
        return module not in _BETWEEN_TASKS or function == "sleep"


def _stack(task: Task) -> Iterator[tuple[str, str]]:
    """Yield the module and the function of each frame of a suspended task, the innermost last."""
    yield "", ""
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        awaited = awaited.cr_await


#: The tasks of all running handlers. A handler's own is None until it needs a branch.
_branches: dict[Task, Branch | None] = {}


def watch(loop: asyncio.AbstractEventLoop, main: Task) -> None:
    """Call it before the handler, which may start tasks ahead of its first call."""
    _branches[main] = None
    if getattr(factory := loop.get_task_factory(), "func", None) is not _start:
        loop.set_task_factory(partial(_start, factory))


def unwatch(main: Task) -> None:
    """Forget the tasks that the handler has left behind too, which may live for good."""
    if root := _branches.pop(main):
        for task in root.family.live:
            _branches.pop(task, None)


def branch_of(task: Task | None) -> Branch | None:
    if task is None or task not in _branches:
        return None
    branch = _branches[task] = _branches[task] or Family(task).root
    return branch


def _start(factory: Any, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Task:
    """The loop's task factory. `factory` is the one that it had before, if any."""
    task: Task = (
        factory(loop, coroutine, **options)
        if factory
        else asyncio.Task(coroutine, loop=loop, **options)
    )
    is_new_branch = not inside.get() and task not in _branches
    if is_new_branch and (parent := branch_of(asyncio.current_task(loop))):
        parent.family.add(task, parent, _function_of(coroutine))
    return task


def _function_of(coroutine: Any) -> str:
    name: str = getattr(coroutine, "__qualname__", "")
    # It starts its tasks in the order of their addresses, which differs from run to run.
    if (given := compat.given_to_as_completed(sys._getframe(2))) is None:
        return name
    if isinstance(given, list | tuple) and coroutine in given:
        return f"{name}[{given.index(coroutine)}]"
    return f"{name}[{secrets.token_hex(8)}]"


def is_under_timeout() -> bool:
    """Whether one of asyncio's timeouts is running in this handler, outside its steps."""
    ctx = current.context.get()
    return any(
        context.get(current.context) is ctx and not context.get(inside)
        for context in compat.timeouts(asyncio.get_running_loop())
    )
