"""Chooses which ready items of a bulk job share a call, and when a call is due."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from ... import conf
from ...declare.bulk import MOST_ITEMS, BulkSpec
from ...declare.jobspec import JobSpec
from ...store import db
from ...store.jobs import claims, lifecycle
from ...store.records import PASSING, Claim, Place

#: A call gets no more items once their payloads add up to this many bytes.
MOST_BYTES = 64_000_000
#: At most this many of a queue's other jobs are compared with the calls that are due.
_COMPARED = 24

#: The items of one call, in order.
Items = list[Place]


class _Calls(NamedTuple):
    #: The calls that are due, by the places of their first items.
    due: list[Items]
    #: The seconds until one more is due, even if no further item comes.
    next_in: float = math.inf


class Gatherer:
    """Claims the calls of one crew's bulk jobs."""

    def __init__(self, replica: str, jobs: Mapping[str, JobSpec]) -> None:
        self._replica = replica
        self.bulk = {name: spec.bulk for name, spec in jobs.items() if spec.bulk}
        #: The monotonic time at which to look for calls again, even if no further item comes.
        self.look_at = math.inf

    def claim(self, queue: str, names: list[str], most: int) -> tuple[list[list[Claim]], list[str]]:
        """Claim the calls whose turn has come among a queue's ready `names`, up to `most`.

        Returns each call's items, and the names that are left to an ordinary claim. Those include a
        bulk job that has a damaged row, since an ordinary claim finds that row and sets it aside.
        """
        # Locked items are rare, and telling them from the others is dear. So that is a second try.
        for free in (False, True):
            chosen, left = self._choose(queue, names, most, free)
            if not chosen:
                break
            call_of = {place.id: n for n, items in enumerate(chosen) for place in items}
            if (claimed := claims.claim_chosen(self._replica, [*call_of])) is None:
                return [], names
            calls = defaultdict(list)
            for claim in claimed:
                calls[call_of[claim.id]].append(claim)
            if calls:
                if len(calls) < most:  # More may be due than one look takes in.
                    self.look_at = -math.inf
                return [*calls.values()], left
        return [], left

    def _choose(
        self, queue: str, names: list[str], most: int, free: bool
    ) -> tuple[list[Items], list[str]]:
        due, left = [], []
        for name in names:
            if calls := name in self.bulk and _find(queue, name, self.bulk[name], most, free):
                due += calls.due
                self.look_at = min(self.look_at, time.monotonic() + calls.next_in)
            else:
                left.append(name)
        return _first_of(due, queue, left, most), left


def _find(queue: str, name: str, bulk: BulkSpec, most: int, free: bool) -> _Calls | None:
    """Return the first `most` calls that are due. Returns None if an item cannot be read."""
    wait = 0 if conf.settings().eager else bulk.wait
    now, window = db.now(), min(bulk.size * most, MOST_ITEMS)
    while (places := claims.first_ready(queue, [name], window, free=free)) is not None:
        # Behind a backlog of this length, waiting for more would only let the backlog grow.
        calls = _form(places, bulk.size, 0 if len(places) == MOST_ITEMS else wait, now)
        first = calls.due[:most]
        is_full = sum(map(len, first)) == len(places)
        if len(places) < window or window == MOST_ITEMS or (is_full and len(first) == most):
            return calls._replace(due=first)
        window = MOST_ITEMS  # The items are of several groups, so look further for each group's.
    return None


def _form(places: Sequence[Place], size: int, wait: float, now: datetime) -> _Calls:
    """Divide ready items into calls. A call is due once it is full, or has waited long enough."""
    due: list[Items] = []
    filling: dict[tuple[str | None, int], tuple[Items, int]] = {}
    for place in places:
        key = place.bulk_group, (most := _most_with(place, size))
        items, taken = filling.pop(key, ([], 0))
        items.append(place)
        if len(items) == most or (taken := taken + place.size) >= MOST_BYTES:
            due.append(items)
        else:
            filling[key] = items, taken
    next_in = math.inf
    for items, _ in filling.values():
        left = min(_wait_left(each, wait, now) for each in items)
        if left > 0 and wait:
            next_in = min(next_in, left)
        else:
            due.append(items)
    return _Calls(sorted(due), next_in)


def _wait_left(place: Place, wait: float, now: datetime) -> float:
    if place.expires_at:  # Wait for at most half the time that the item has before it expires.
        wait = min(wait, (place.expires_at - place.next_attempt_at).total_seconds() / 2)
    return wait - (now - place.next_attempt_at).total_seconds()


def _most_with(place: Place, size: int) -> int:
    # An item runs alone if a further crash or setback would count against it.
    if place.crashes >= lifecycle.RUNS_ALONE or (place.setbacks or 0) >= PASSING.free:
        return 1
    return max(1, min(size, place.bulk_size or size))


def _first_of(calls: list[Items], queue: str, others: Sequence[str], most: int) -> list[Items]:
    """Return the calls that are among the queue's first `most`, counting its jobs of `others`."""
    calls = sorted(calls)
    compared = min(most, _COMPARED)
    ahead = claims.first_ready(queue, others, compared, free=True) if calls and others else None
    line = sorted([*(ahead or ()), *(items[0] for items in calls)])[:most]
    if ahead and len(ahead) == _COMPARED:  # There may be many more that come before the calls.
        line = [place for place in line if place <= ahead[-1]]
    chosen, room = [], MOST_BYTES
    for items in calls:
        if items[0] > line[-1] or room <= 0:
            break
        chosen.append(items)
        room -= sum(each.size for each in items)
    return chosen
