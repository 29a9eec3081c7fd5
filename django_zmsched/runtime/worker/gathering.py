"""Chooses which ready items of a bulk job share a call, and when a call is due."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from ... import conf
from ...declare.bulk import MOST_ITEMS, BulkSpec
from ...store.jobs import claims, lifecycle
from ...store.records import PASSING, Place

#: A call gets no more items once their payloads add up to this many bytes.
MOST_BYTES = 64_000_000
#: At most this many of a queue's other jobs are compared with the calls that are due.
_COMPARED = 24

#: The items of one call, in order.
Items = list[Place]


class Calls(NamedTuple):
    #: The calls that are due, by the places of their first items.
    due: list[Items]
    #: The seconds until one more is due, even if no further item comes.
    next_in: float = math.inf


def find(queue: str, name: str, bulk: BulkSpec, most: int, now: datetime) -> Calls | None:
    """Return the first `most` calls that are due. Returns None if an item cannot be read."""
    wait = 0 if conf.settings().eager else bulk.wait
    window = min(bulk.size * most, MOST_ITEMS)
    while (places := claims.first_ready(queue, [name], window)) is not None:
        # Behind a backlog of this length, waiting for more would only let the backlog grow.
        calls = form(places, bulk.size, 0 if len(places) == MOST_ITEMS else wait, now)
        first = calls.due[:most]
        is_full = sum(map(len, first)) == len(places)
        if len(places) < window or window == MOST_ITEMS or (is_full and len(first) == most):
            return calls._replace(due=first)
        window = MOST_ITEMS  # The items are of several groups, so look further for each group's.
    return None


def form(places: Sequence[Place], size: int, wait: float, now: datetime) -> Calls:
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
        left = wait - (now - min(each.next_attempt_at for each in items)).total_seconds()
        if left > 0 and wait:
            next_in = min(next_in, left)
        else:
            due.append(items)
    return Calls(sorted(due), next_in)


def _most_with(place: Place, size: int) -> int:
    # An item runs alone if a further crash or setback would count against it.
    if place.crashes >= lifecycle.RUNS_ALONE or (place.setbacks or 0) >= PASSING.free:
        return 1
    return max(1, min(size, place.bulk_size or size))


def first_of(calls: list[Items], queue: str, others: Sequence[str], most: int) -> list[Items]:
    """Return the calls that are among the queue's first `most`, counting its jobs of `others`."""
    calls = sorted(calls)
    ahead = claims.first_ready(queue, others, min(most, _COMPARED)) if calls and others else None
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
