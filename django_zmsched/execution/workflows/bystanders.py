"""Tells whether a handler's asyncio tasks that are in no step or wait are busy or just blocked.

A job may be suspended only if none of its tasks can go on by itself. A task blocked on an asyncio
lock, event or queue counts as busy, unless another task of the same handler would release it.
"""

import asyncio
import gc
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ...common import current
from . import internals, tasks
from .tasks import Family, Task

#: Seconds for which a handler's other asyncio tasks wait for one that is busy outside any step.
PATIENCE = 10.0
_LOCKS = (asyncio.Lock, asyncio.Semaphore)
#: How many references we follow from a task's variables when we search for a lock. Four is enough
#: to go through a closure's cell, an object, a dict and a list.
_DEPTH = 4
#: The search of a task's variables stops at these types, since they refer to almost everything.
_SHARED = (type, ModuleType, FunctionType, FrameType, asyncio.Future, asyncio.AbstractEventLoop)
_CALLS = {"astep", "asleep", "acall", "agather", "areceive", "areceive_any"}


class Bystanders:
    def __init__(self, family: Family, asking: Collection[Task]) -> None:
        self._family, self._asking = family, asking
        self._changed_at = time.monotonic()
        #: Tasks that were busy for over `PATIENCE` after a step or wait. We stop waiting for them.
        self._given_up_on: set[Task] = set()
        #: What each task was awaiting the last time that we stopped waiting for busy tasks. A task
        #: that awaits something else now has woken since then.
        self._at_rest: dict[Task, object] = {}

    def all(self) -> list[Task]:
        return [task for task in self._family.live if task not in self._asking]

    def note_change(self) -> None:
        self._changed_at = time.monotonic()

    def _is_patient(self) -> bool:
        return time.monotonic() - self._changed_at < PATIENCE

    def may_yet_call(self) -> bool:
        return self._is_patient() and bool(self._busy(self.all()))

    def are_reacting(self) -> bool:
        """Whether a task is still busy after being woken by the latest result of a step or wait.

        A task also counts if another task woke it in reaction to that result.
        """
        now = {task: internals.awaited_future(task) for task in self.all()}
        woken = {task for task, on in now.items() if not on or on is not self._at_rest.get(task)}
        callers = [task for task in woken - self._given_up_on if self._family.live[task].has_called]
        busy = self._busy(self._with_helpers(callers))
        if busy and self._is_patient():
            return True
        self._given_up_on.update(busy)
        self._at_rest = dict(now)
        return False

    def _with_helpers(self, callers: list[Task]) -> list[Task]:
        """Return `callers`, plus the tasks they await that have never begun a step or a wait."""
        live, found = self._family.live, list(callers)
        helpers = {task for task in self.all() if not live[task].has_called} - self._given_up_on
        for task in found:
            if helpers and isinstance(awaited := internals.blocker(task), list):
                own = awaited or [each for each in helpers if live[each].parent is live[task]]
                found += (new := helpers.intersection(own))
                helpers -= new
        return found

    def would_be_cut_off(self) -> bool:
        """Whether suspending the job now would cancel a busy task whose work matters.

        A busy task may be cancelled only if it is a background helper: the main task is in a step
        or wait, and the busy task has never begun one and does not look as if it will.
        """
        return any(
            self._family.main not in self._asking
            or self._family.live[task].has_called
            or _may_call(task)
            for task in self._busy(self.all(), must_hold=False)
        )

    def _busy(self, among: list[Task], *, must_hold: bool = True) -> list[Task]:
        helpers = (task for task in among if not self._family.live[task].has_called)
        timed = tasks.under_a_timeout(helpers)
        blockers = {task: task if task in timed else self._blocker(task) for task in among}
        gates = {each for task, each in blockers.items() if each not in (None, task)}
        ours = self._opened_by_siblings(gates, must_hold) if gates else ()
        return [task for task, each in blockers.items() if each is not None and each not in ours]

    def _blocker(self, task: Task) -> object:
        """Return what the task is waiting for.

        That is an asyncio lock, event or queue, or None if it waits only for other tasks of this
        handler. If the task can run, or waits for anything else, return the task itself.
        """
        awaited = internals.blocker(task)
        if not isinstance(awaited, list):
            return awaited or task
        return None if all(each.done() or each in self._family.live for each in awaited) else task

    def _opened_by_siblings(self, gates: set[object], must_hold: bool) -> set[object]:
        """Return the `gates` (locks, events, queues) that the handler's other tasks refer to.

        With `must_hold`, a lock counts only if such a task holds it, since other jobs may share it.
        """
        if (ours := _gates_of(self._asking, gates, must_hold)) == gates:
            return ours
        blocked: dict[object, list[Task]] = defaultdict(list)
        for task in self._family.live:
            blocker = task if task in self._asking else self._blocker(task)
            blocked[None if blocker is task else blocker].append(task)
        ours, able = set(), blocked.pop(None, [])
        while able and not gates <= ours:
            found = _gates_of(able, blocked.keys() - ours, must_hold)
            ours |= found
            able = [task for gate in found for task in blocked[gate]]
        return ours


def _gates_of(owners: Iterable[Task], gates: set[object], must_hold: bool) -> set[object]:
    wanted = {id(gate): gate for gate in gates}
    level: list[Any] = [each for task in owners for each, _ in internals.coroutines(task)]
    seen: set[int] = set()
    found: set[object] = set()
    for _ in range(_DEPTH + 1):
        reached = [each for holder in level for each in internals.entered(holder)]
        level = [each for each in gc.get_referents(*level) if id(each) not in seen]
        reached += [each for each in level if not (must_hold and isinstance(each, _LOCKS))]
        found |= {each for each in reached if id(each) in wanted}
        if len(found) == len(wanted):
            break
        seen.update(map(id, level))
        level = [*{id(each): each for each in level if not isinstance(each, _SHARED)}.values()]
    return found


def _may_call(task: Task) -> bool:
    """Guess whether a task may begin a step or wait later on.

    We assume so if its code mentions a method such as `astep`, or if it has `ctx` in a variable.
    But if its code mentions "progress", we assume that it has `ctx` only to report progress.
    """
    frames = [frame for _, frame in internals.coroutines(task)]
    names, ctx = {name for each in frames for name in each.f_code.co_names}, current.context.get()
    has_ctx = any(value is ctx for each in frames for value in each.f_locals.values())
    return bool(names & _CALLS) or (has_ctx and not any("progress" in name for name in names))
