"""Tells whether the tasks that are in no call are busy, or only wait for their siblings.

A job may wait only if no task can go on by itself. A task that is blocked on a lock, an event or a
queue can, unless it is a sibling that would let it through.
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

#: Seconds for which a busy task may hold the others up.
PATIENCE = 10.0
_LOCKS = (asyncio.Lock, asyncio.Semaphore)
#: We follow this many references from a variable: a closure's cell, an object, its dict, a list.
_DEPTH = 4
#: Objects of these types lead to everything, so the search for a task's own stops at them.
_SHARED = (type, ModuleType, FunctionType, FrameType, asyncio.Future, asyncio.AbstractEventLoop)
_CALLS = {"astep", "asleep", "acall", "agather", "areceive", "areceive_any"}


class Bystanders:
    def __init__(self, family: Family, asking: Collection[Task]) -> None:
        self._family, self._asking = family, asking
        self._changed_at = time.monotonic()
        #: The tasks that stayed busy so long after an answer that no later answer waits for them.
        self._given_up_on: set[Task] = set()
        #: What each task was blocked on when the last answer had been dealt with.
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
        """Whether a task that has had an answer, or one that it has woken, is still busy."""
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
        """Return the callers, and the tasks that they await and that have made no call."""
        live, found = self._family.live, list(callers)
        helpers = {task for task in self.all() if not live[task].has_called} - self._given_up_on
        for task in found:
            if helpers and isinstance(awaited := internals.blocker(task), list):
                own = awaited or [each for each in helpers if live[each].parent is live[task]]
                found += (new := helpers.intersection(own))
                helpers -= new
        return found

    def would_be_cut_off(self) -> bool:
        """Whether suspending the job would lose a busy task's work, other than a mere helper's."""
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
        """Return the task's lock, event or queue; None if it awaits siblings; or else the task."""
        awaited = internals.blocker(task)
        if not isinstance(awaited, list):
            return awaited or task
        return None if all(each.done() or each in self._family.live for each in awaited) else task

    def _opened_by_siblings(self, gates: set[object], must_hold: bool) -> set[object]:
        """Return the gates (locks, events, queues) that a sibling task has in its variables.

        With `must_hold`, a lock counts only if the sibling holds it, since other jobs may share it.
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
    """Guess from its code whether a task may make a call, or uses `ctx` for more than progress."""
    frames = [frame for _, frame in internals.coroutines(task)]
    names, ctx = {name for each in frames for name in each.f_code.co_names}, current.context.get()
    has_ctx = any(value is ctx for each in frames for value in each.f_locals.values())
    return bool(names & _CALLS) or (has_ctx and not any("progress" in name for name in names))
