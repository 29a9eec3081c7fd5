"""Gives a fair key one turn at a limit key, however many of its lines wait for that key.

A tenant has a line for each document, say, if its jobs are debounced or limited by document. The
mark of one such line has a real place. The others are parked: their places are far in the future,
in a span that belongs to the fair key, so that the index finds them in the order due. A parked line
is never lost, since it gets the room if no other line wants it.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import Q, QuerySet

from ...models import Job
from .. import db, lines
from ..records import Head

PARKED = datetime(5000, 1, 1, tzinfo=UTC)
#: A span has a microsecond for each second from 1970 to 2106. The last span ends before 9999.
_SPAN, _SPANS = timedelta(microseconds=2**32), 2**25


class Party(NamedTuple):
    """The lines of one `Team`, which is a priority and a fair key, that wait for one limit key."""

    key: str
    #: The priority, negated.
    rank: int
    fair_key: str | None

    @property
    def span_start(self) -> datetime:
        return PARKED + _SPAN * (zlib.crc32(ascii(self.fair_key).encode()) % _SPANS)

    def parked_at(self, due_at: datetime) -> datetime:
        return self.span_start + timedelta(microseconds=max(0, int(due_at.timestamp()))) % _SPAN


def may_have_siblings(head: Head) -> bool:
    """Whether one of the job's limit keys depends on something else than its fair key."""
    return any(key.partition(":")[2] not in ("", head.fair_key) for key in head.filing.keys)


def parked(party: Party) -> QuerySet[Job]:
    span = Q(blocked_at__gte=party.span_start, blocked_at__lt=party.span_start + _SPAN)
    return lines.blocked(party.key).filter(span, priority=-party.rank, fair_key=party.fair_key)


def give_turns(places: Mapping[Party, datetime]) -> bool:
    """Give each party its place, if all its lines are parked. Returns whether any were."""
    fair_keys, placed = defaultdict(list), set[Party]()
    for party in places:
        fair_keys[party.key, party.rank].append(party.fair_key)
    for (key, rank), own in fair_keys.items():
        marks = lines.blocked(key).filter(priority=-rank, blocked_at__lt=PARKED).order_by()
        for some in db.slices(own):
            found = marks.filter(Q(fair_key__in=some) | Q(fair_key=None)).distinct()
            placed.update(Party(key, rank, e) for e in found.values_list("fair_key", flat=True))
    firsts = [
        Job(id=id, blocked_at=at)
        for party, at in places.items()
        if party not in placed
        for id in db.lock_available(parked(party)).values_list("pk", flat=True)[:1]
    ]
    db.update_each(firsts, ["blocked_at"])
    return bool(firsts)


def mend(now: datetime) -> None:
    """Give a place to each party that has lost its own, as when that job was cancelled."""
    held = db.rows(Job).filter(state="pending", stage="held", blocked_by__isnull=False)
    found = held.filter(blocked_at__gte=PARKED).values_list("blocked_by", "priority", "fair_key")
    parties = [Party(key, -priority, fair_key) for key, priority, fair_key in found.distinct()]
    for some in db.slices(parties):
        db.transactional(give_turns)(dict.fromkeys(some, now))
