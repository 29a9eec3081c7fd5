"""Chooses a queue's next jobs so that, within a priority, their fair keys take turns.

The keys that have claimable jobs form a ring, in sorted order, and the jobs without a key are one
more. A replica remembers only the key that it served last, and goes on from there. So turns need no
write, and a job that is retried, moved or cancelled needs no care.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from ...declare import templates
from ...store import db, engines, faults, memos
from ...store.records import Entrant, Level, Names

#: Stands for the next job without a fair key. An ordinary claim takes those.
KEYLESS: Entrant = ("", datetime.min.replace(tzinfo=UTC), "", 0)
#: How many levels a replica remembers its place in. A project may give each job its own priority.
_REMEMBERED = 1000


class Turns:
    def __init__(self, jobs: Iterable[str]) -> None:
        #: The key that was served last, in each queue and priority.
        self._last: dict[Level, str] = {}
        self._memo = templates.digest(f"turns of {sorted(jobs)}")

    def choose(self, queue: str, names: Names, most: int, *, free: bool) -> list[Entrant] | None:
        """Return the next `most` jobs, in order. With `free`, it leaves out those that are locked.

        Returns None if a job cannot be read.
        """
        with faults.suppress_unless_outage(), db.savepoint_if_needed():
            return self._choose(queue, names, most, free)
        return None

    def _choose(self, queue: str, names: Names, most: int, free: bool) -> list[Entrant]:
        engine, chosen = engines.current(), list[Entrant]()
        plain = engine.first_ready(queue, names.plain, most, free=free) if names.plain else []
        keyless, priority = Counter(-place.rank for place in plain), 2**31
        while len(chosen) < most:
            if (top := engine.top_level(queue, names.fair, priority)) is None:
                return [*chosen, *[KEYLESS] * keyless.total()][:most]
            for higher in [each for each in keyless if each > top]:
                chosen += [KEYLESS] * keyless.pop(higher)
            if (room := most - len(chosen)) > 0:
                ring = _Ring(level := Level(queue, priority := top), self._last_of(level), free)
                ring.read(names.fair, keyless.pop(top, 0), room)
                chosen += (taken := db.up_to_bytes((each, each[3]) for each in ring.first(room)))
                self._last[level] = taken[-1][0] if taken else self._last[level]
                if sum(each[3] for each in chosen) >= db.BATCH_BYTES:
                    break
        return chosen[:most]

    def _last_of(self, level: Level) -> str:
        if not self._last:
            stored = json.loads(memos.read(self._memo) or "[]")
            self._last = {Level(queue, priority): key for queue, priority, key in stored}
        self._last[level] = self._last.pop(level, "")
        if len(self._last) > _REMEMBERED:
            del self._last[next(iter(self._last))]
        return self._last[level]

    def save(self) -> None:
        """Leave our places to the next replica, or brief ones would serve only the first keys."""
        if self._last:
            memos.put(self._memo, json.dumps([(*level, key) for level, key in self._last.items()]))


class _Ring:
    """The first jobs of the keys that follow the key `last` in one level."""

    def __init__(self, level: Level, last: str, free: bool) -> None:
        self._level, self._last, self._free = level, last, free
        self._names: dict[str, list[str]] = {}
        self._jobs: dict[str, list[Entrant]] = {}

    def read(self, names: Sequence[str], keyless: int, most: int) -> None:
        """Read enough to know the next `most` jobs. `keyless` jobs have no key."""
        after, depth = self._last, 0
        # A key may turn out to have no job for us, as when its jobs are locked.
        while (missing := most - sum(map(bool, self._jobs.values()))) > 0:
            if not (keys := self._list(names, after, missing)):
                break
            after, depth = keys[-1], depth or math.ceil(most / len(keys))
            self._read_jobs(keys, depth)
            if len(keys) < missing:
                break
        # Some keys have fewer jobs than their share, so the others get more.
        while (missing := most - min(keyless, depth) - sum(map(len, self._jobs.values()))) > 0:
            if not (deep := [key for key, jobs in self._jobs.items() if len(jobs) == depth]):
                break
            depth += math.ceil(missing / (len(deep) + (keyless > depth)))
            self._read_jobs(deep, depth)
        self._jobs[""] = [KEYLESS] * keyless

    def _list(self, names: Sequence[str], after: str, most: int) -> list[str]:
        """Return the next keys of the ring that have not been listed before."""
        found = defaultdict(list)
        for key, name in engines.current().fair_keys(self._level, names, after, most):
            found[key].append(name)
        keys = [key for key in _in_ring(found, after)[:most] if key not in self._names]
        self._names |= {key: found[key] for key in keys}
        return keys

    def _read_jobs(self, keys: Sequence[str], depth: int) -> None:
        lanes = [(key, name) for key in keys for name in self._names[key]]
        found: dict[str, list[Entrant]] = {key: [] for key in keys}
        for job in engines.current().first_in_turn(self._level, lanes, depth, free=self._free):
            found[job[0]].append(job)
        self._jobs |= {key: sorted(jobs)[:depth] for key, jobs in found.items()}

    def first(self, most: int) -> list[Entrant]:
        lines = [*filter(None, map(self._jobs.get, _in_ring(self._jobs, self._last)))]
        chosen: list[Entrant] = []
        for depth in range(most):
            chosen += (line[depth] for line in lines)
            if len(chosen) >= most or not (lines := [e for e in lines if len(e) > depth + 1]):
                break
        return chosen[:most]


def _in_ring(keys: Iterable[str], after: str) -> list[str]:
    return sorted(keys, key=lambda key: (key <= after, key))
