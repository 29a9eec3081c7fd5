"""Follows the tasks that an async handler starts, and gives each the same id in every run."""

import asyncio
import hashlib
import secrets
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Reversible
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

from ...common import current
from . import internals

Task = asyncio.Task[Any]
Loop = asyncio.AbstractEventLoop

#: The workflow step that this code is inside, if any. Tasks started in a step are not tracked.
inside: ContextVar[tuple[Any, Any] | None] = ContextVar("zmsched_step", default=None)
#: A handler's ended tasks are remembered only up to this many, since it may start tasks all day.
_MOST_REMEMBERED = 100_000


class Branch:
    """The identity of one of a handler's asyncio tasks, which is the same in every run.

    It consists of the parent task, the task's function, and how many tasks that parent had already
    started with the same function.
    """

    #: `has_called` is whether this task, or a task descended from it, has begun a step or wait.
    #: `has_returned` is whether the task has ended without an error.
    has_called = has_returned = False

    def __init__(
        self, family: "Family", parent: "Branch | None", place: str, *, is_shuffled: bool = False
    ) -> None:
        self.family, self.parent, self._place = family, parent, place
        #: Whether this task or an ancestor starts in random order, so its id differs in each run.
        self.is_shuffled: bool = is_shuffled or bool(parent and parent.is_shuffled)
        self.digest: int = crc32(place.encode(), parent.digest if parent else 0)
        self.started: Counter[str] = Counter()
        #: Maps coroutines to the tasks we started for them before `as_completed` asked for them.
        self.ahead: dict[object, Task] = {}

    @cached_property
    def id(self) -> str:
        """The task's id in checkpoints. It is stored, so its formula must not change."""
        if self.parent is None:
            return ""
        return hashlib.sha256(f"{self.parent.id}/{self._place}".encode()).hexdigest()[:16]

    def fork(self, coroutine: object, *, is_shuffled: bool) -> "Branch":
        function = getattr(coroutine, "__qualname__", "")
        self.started[function] += 1
        number = secrets.token_hex(8) if is_shuffled else self.started[function]
        return Branch(self.family, self, f"{function}#{number}", is_shuffled=is_shuffled)

    def note_call(self) -> None:
        self.has_called = True
        if self.parent and not self.parent.has_called:
            self.parent.note_call()

    def descends_from(self, other: "Branch") -> bool:
        return self.parent is not None and (
            self.parent is other or self.parent.descends_from(other)
        )


class Family:
    """An async handler's main asyncio task, and all the tasks started from it."""

    def __init__(self, main: Task) -> None:
        # The job's id goes into each task's hash (see `_BranchTask`), so that the tasks of
        # different jobs have different hashes.
        job_id = getattr(current.context.get(), "job_id", "")
        self.main, self.root = main, Branch(self, None, str(job_id))
        self.root.note_call()
        self.live = {main: self.root}
        #: A callback that gets each task as it ends, before whatever awaits that task is woken.
        self.on_end: Callable[[Task], object] = lambda task: None
        self._by_id = {"": self.root}
        self._unindexed: deque[Branch] = deque(maxlen=_MOST_REMEMBERED)

    def enter(self, task: Task, branch: Branch) -> None:
        self.live[task] = _branches[task] = branch

    def leave(self, task: Task) -> Branch:
        _branches.pop(task, None)
        return self.live.pop(task)

    def follow(self, task: Task, branch: Branch) -> None:
        self.enter(task, branch)
        self._unindexed.append(branch)
        task.add_done_callback(self._note_end)

    def _note_end(self, task: Task) -> None:
        self.leave(task).has_returned = internals.has_returned(task)
        self.on_end(task)

    def find(self, id: str) -> Branch | None:
        while self._unindexed:
            branch = self._unindexed.popleft()
            self._by_id[branch.id] = branch
        return self._by_id.get(id)


class _BranchTask(Task):
    """A task whose hash is the same in every run.

    `asyncio.wait` returns sets of tasks, and a handler must iterate over them in the same order in
    every run.
    """

    def __init__(self, coroutine: Any, branch: Branch, **options: Any) -> None:
        self._digest = branch.digest
        branch.family.enter(self, branch)  # Register first: an eager task runs in `__init__`.
        try:
            super().__init__(coroutine, **options)
        except BaseException:
            branch.family.leave(self)
            raise

    def __hash__(self) -> int:
        return self._digest


#: Maps every running handler's tasks to their identities. A main task has None until it needs one.
_branches: dict[Task, Branch | None] = {}
#: Passes a new task's identity from `_start` to the loop's task factory, `_make`.
_to_make: WeakKeyDictionary[Loop, Branch | None] = WeakKeyDictionary()


def watch(loop: Loop, main: Task) -> None:
    """Track the asyncio tasks that `main` starts. Call this before the handler runs."""
    _branches[main] = None
    if loop not in _to_make:
        _to_make[loop] = None
        # `create_task` is wrapped too, since other code may wrap or replace our task factory.
        vars(loop)["create_task"] = partial(_start, loop, loop.create_task)
        loop.set_task_factory(loop.get_task_factory() or _make)


def keeps_its_order(task: Task) -> bool:
    return isinstance(task, _BranchTask)


def unwatch(main: Task) -> None:
    """Stop tracking a handler's main task and any tasks it left running, which may never end."""
    if root := _branches.pop(main):
        for task in root.family.live:
            _branches.pop(task, None)


def branch_of(task: Task | None) -> Branch | None:
    if task is None or task not in _branches:
        return None
    branch = _branches[task] = _branches[task] or Family(task).root
    return branch


def _make(loop: Loop, coroutine: Any, **options: Any) -> Task:
    """Our task factory for the event loop. A factory installed later, like Sentry's, calls it."""
    branch, _to_make[loop] = _to_make[loop], None
    if branch:
        return _BranchTask(coroutine, branch, loop=loop, **options)
    return asyncio.Task(coroutine, loop=loop, **options)


def _start(loop: Loop, create_task: Callable[..., Task], coroutine: Any, **options: Any) -> Task:
    """Stands in for `loop.create_task`, to give each task that a handler starts a stable id."""
    parent = None if inside.get() else branch_of(asyncio.current_task(loop))
    if parent is None:
        return create_task(coroutine, **options)

    def start(coroutine: Any, *, is_shuffled: bool = False) -> Task:
        branch = _to_make[loop] = parent.fork(coroutine, is_shuffled=is_shuffled)
        try:
            if (factory := loop.get_task_factory()) is None:
                task = _make(loop, coroutine, **options)
            elif factory is getattr(asyncio, "eager_task_factory", None):
                task = _make(loop, coroutine, **{"eager_start": True, **options})
            else:
                task = create_task(coroutine, **options)
        finally:
            _to_make[loop] = None
        branch.family.follow(task, branch)
        return task

    if (given := internals.given_to_as_completed(sys._getframe(1))) is None:
        return start(coroutine)
    # `as_completed` creates its tasks in random order, which would change their ids from run to
    # run. So when it asks for the first task, we start them all in the order of the list that it
    # was given, and then return each one as it is asked for.
    if coroutine not in parent.ahead:
        if not isinstance(given, Reversible) or coroutine not in [*given]:
            return start(coroutine, is_shuffled=True)
        parent.ahead = {one: start(one) for one in dict.fromkeys(given) if asyncio.iscoroutine(one)}
    return parent.ahead.pop(coroutine)


def _timeouts() -> list[object]:
    """Return the tasks and futures under an asyncio timeout in this handler, outside its steps."""
    ctx = current.context.get()
    return [
        target
        for context, target in internals.timeouts(asyncio.get_running_loop())
        if context.get(current.context) is ctx and not context.get(inside)
    ]


def under_a_timeout(among: Iterable[Task]) -> set[Task]:
    if not (targets := set(_timeouts())):
        return set()
    return {task for task in among if targets & {task, internals.awaited_future(task) or task}}


def is_under_timeout(family: Family | None = None) -> bool:
    """Whether an asyncio timeout is running, ignoring tasks that never began a step or a wait."""
    live = family.live if family else {}
    helpers = [task for task, branch in live.items() if not branch.has_called]
    own = {*helpers, *filter(None, map(internals.awaited_future, helpers))}
    return not own.issuperset(_timeouts())
