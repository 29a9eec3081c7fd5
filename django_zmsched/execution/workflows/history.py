"""Matches each step or wait (a "call") of a workflow to the record that an earlier run stored.

A call is found by its name. Calls with the same name are told apart by the asyncio task (the
"branch") that makes them, and then by their order. A name that only one task has used may move to
another task, as when a deploy starts the tasks in another order.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter

from ...store.records import Call, Record
from .tasks import Branch


class Ambiguous(Exception):
    """We cannot tell whether a step or wait is a new one, or one that an earlier run stored."""


class History:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.records = {record[:2]: record for record in sorted(records, key=attrgetter("use"))}
        #: The stored steps and waits that this run has not reached yet, by name and by task id.
        self._left: dict[str, dict[str | None, deque[Record]]] = defaultdict(dict)
        for record in self.records.values():
            self._left[record.name].setdefault(record.branch, deque()).append(record)
        self._taken: set[tuple[str, int]] = set()
        self._last_use: Counter[str] = Counter()
        #: For each step or wait name, `_recorders` has the ids of the tasks that used it in earlier
        #: runs, and `_callers` the ids of those that have used it in this run.
        self._recorders = {name: left.keys() - {None} for name, left in self._left.items()}
        self._callers: dict[str, set[str]] = defaultdict(set)
        #: When a step or wait has moved to another task, this maps (its name, the new task's id) to
        #: the id of the task under which it is stored.
        self._moved: dict[tuple[str, str], str] = {}
        self._given_away: set[tuple[str, str]] = set()
        #: The ids of tasks that began a step or wait for which they had no stored record.
        self._diverged: set[str] = set()
        #: For each task id, the latest position that the task has reached in the stored order of
        #: results. It is infinite once the task has begun a step or wait with no stored record.
        self._latest: dict[str, tuple[float, int]] = defaultdict(lambda: (0, 0))

    def identify(self, kind: str, name: str, branch: Branch | None, *, settled: bool) -> Call:
        """Return the `Call` that identifies this step or wait among the job's uses of `name`.

        `settled` means that no other task is about to use the name. Only then may a record that was
        stored by another task be given to this one.
        """
        caller = branch.id if branch else ""
        if (name, caller) in self._given_away:
            raise Ambiguous
        self._callers[name].add(caller)
        label = self._moved.get((name, caller), caller)
        if (record := self._take(name, label)) is None:
            self._diverged.add(caller)
            former = self._former_owner(name, branch, settled) if self._left.get(name) else None
            if former is not None:
                label = self._moved[name, caller] = former
                self._given_away.add((name, former))
                record = self._take(name, label)
        self._latest[caller] = max(self._latest[caller], record.turn if record else (math.inf, 0))
        return Call(name, record.use if record else self._free_use(name), kind, label)

    def _take(self, name: str, label: str) -> Record | None:
        left = self._left.get(name, {})
        owners = [each for each in (label, None) if each in left]
        if not owners:
            return None
        owner = min(owners, key=lambda each: left[each][0].use)
        record = left[owner].popleft()
        if not left[owner]:
            del left[owner]
        self._taken.add(record[:2])
        return record

    def _free_use(self, name: str) -> int:
        use = self._last_use[name] + 1
        while (name, use) in self.records:
            use += 1
        self._last_use[name] = use
        return use

    def _former_owner(self, name: str, branch: Branch | None, settled: bool) -> str | None:
        """Return the id of the task that stored this step or wait, or None if it is a new one."""
        labels = [label or "" for label in self._left[name]]
        owners = [branch.family.find(label) if branch else None for label in labels]
        records = next(iter(self._left[name].values()))
        if len(self._recorders[name]) > 1 or len(self._callers[name]) > 1:
            if all(owners):
                return None
        elif settled and self._has_moved(records[0], owners[0], branch):
            return labels[0]
        raise Ambiguous

    def _has_moved(self, record: Record, owner: Branch | None, caller: Branch | None) -> bool:
        """Whether the stored step or wait `record` has moved from the task `owner` to `caller`.

        False means that `owner` may just not have reached it yet.
        """
        if owner is None or caller is None or owner.has_returned or caller.descends_from(owner):
            return True
        # If `caller` already got a result stored after this one, assume a new step, not a move.
        if self._latest[caller.id] > record.turn:
            return False
        return owner.id in self._diverged or any(caller.id in left for left in self._left.values())

    @cached_property
    def _answers(self) -> deque[Record]:
        finished = (record for record in self.records.values() if record.point.finished)
        return deque(sorted(finished, key=attrgetter("turn")))

    def next_turn(self) -> tuple[int, int] | None:
        """Return the position of the earliest stored result that this run has not asked for."""
        while self._answers and self._answers[0][:2] in self._taken:
            self._answers.popleft()
        return self._answers[0].turn if self._answers else None

    def skip_to(self, turn: tuple[int, int]) -> None:
        """Stop expecting the handler to ask for the results stored before position `turn`.

        Its code may have changed since they were stored, so it may never ask for them.
        """
        while self._answers and self._answers[0].turn < turn:
            self._answers.popleft()
