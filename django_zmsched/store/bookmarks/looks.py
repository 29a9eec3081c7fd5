"""Keeps a thread's bookmarks, and brings them up to date."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from django.db.models import Q

from ... import conf
from ...common.logs import logger
from .. import db, faults
from ..vendors.postgres_calls import array, fetch, texts
from ..vendors.state import state_of
from . import horizon, spans, statements
from .indexes import FOR_HOUSEKEEPING, IN_TURN, Shelf, WaitingIndex
from .spans import Lane, Span

#: With more spans than this, a look would cost more than it saves.
MOST_SPANS = 10_000
#: How many limit keys a thread follows before it forgets them all.
_MOST_KEYS = 20_000
#: After a look has failed, the thread scans without bookmarks for this many seconds.
_GIVEN_UP = 30
#: Reading past fewer dead entries than this costs less than trimming their span.
_WORTH_TRIMMING = 8


class Bookmarks:
    """Where the live rows of some indexes were at the last look. One thread owns it."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self.period = shelf, horizon.period
        #: For each index: the spans of each lane, grouped by the lane's first column.
        self._spans: dict[WaitingIndex, dict[Any, dict[Lane, list[Span]]]] = {}
        #: The limit keys that are followed, if the shelf follows them on demand.
        self._keys: set[str] = set()
        #: The parameters by which `statements.written_since` finds what came after the last look.
        self.moment: dict[str, Any] = {}
        self._server = None
        #: The lanes that have been claimed from since the last look.
        self.claimed_from: set[Lane] = set()
        #: For each fair key: how many of its jobs have been read since its spans were trimmed.
        self._passed: Counter[str] = Counter()
        self.is_usable = False
        self._afresh_at = -math.inf

    def of(
        self, index: WaitingIndex, only: Collection[Any] | None = None
    ) -> list[tuple[Lane, Span]]:
        """Return the index's spans, or `only` those whose lanes begin with one of these values."""
        groups = self._spans[index]
        chosen = groups.values() if only is None else filter(None, map(groups.get, only))
        return [(lane, span) for each in chosen for lane, own in each.items() for span in own]

    def heads(
        self, index: WaitingIndex, only: Collection[Any] | None = None
    ) -> Iterator[tuple[Lane, datetime]]:
        """Yield each lane that has rows, with the time of its first one."""
        groups = self._spans[index]
        for group in groups.values() if only is None else filter(None, map(groups.get, only)):
            yield from ((lane, own[0].first) for lane, own in group.items())

    def lanes(self, index: WaitingIndex) -> Iterator[Lane]:
        return chain.from_iterable(self._spans[index].values())

    def earliest(self, index: WaitingIndex, only: Collection[Any] | None = None) -> datetime | None:
        return min((at for _, at in self.heads(index, only)), default=None)

    def note_turns(self, keys: Collection[str], found: Counter[str], asked: int) -> None:
        """Count the jobs that were found of each fair key. One that had too few may be empty."""
        for key in filter(self._spans[IN_TURN].__contains__, keys):
            self._passed[key] += found[key] if found[key] >= asked else _WORTH_TRIMMING

    def worth_trimming(self) -> list[str]:
        return [key for key, count in self._passed.items() if count >= _WORTH_TRIMMING]

    def look(self, only: Collection[Any] | None) -> None:
        began = time.monotonic()
        is_due = began >= self._afresh_at or len(self._keys) > _MOST_KEYS
        if not (is_due or self.is_usable):
            return
        self.is_usable = False
        try:
            self.is_usable = (not is_due and self._go_on(only)) or self._start_afresh(only)
        except Exception as error:
            # A date that Python cannot read does this. A plain scan finds and sets aside its row.
            if faults.is_outage(error):
                self._afresh_at = -math.inf
                raise
            logger.warning("Scanning without bookmarks for a while: %s", faults.summary(error))
        if not self.is_usable:
            self._afresh_at = time.monotonic() + _GIVEN_UP

    def _start_afresh(self, only: Collection[Any] | None) -> bool:
        """Read the indexes from their heads. That also finds rows that were changed by hand."""
        self._spans = {index: {} for index in self._shelf.indexes}
        self._keys, self._passed, self.moment = set(), Counter(), {}
        began = time.monotonic()
        is_whole = self._read(statements.look(self._shelf, afresh=True), only, {})
        self._afresh_at = began + max(conf.settings().poll_interval, horizon.rest_after(began))
        return is_whole

    def _go_on(self, only: Collection[Any] | None) -> bool:
        given = {index: self.of(index, only) for index in self._shelf.indexes}
        is_few = sum(map(len, given.values())) < MOST_SPANS
        if not self._shelf.on_demand:  # Lanes that are not trimmed pile up, as fair keys' do.
            is_few &= sum(map(len, self._spans.values())) < MOST_SPANS
        return is_few and self._read(statements.look(self._shelf, afresh=False), only, given)

    def _read(
        self,
        sql: str,
        only: Collection[Any] | None,
        given: dict[WaitingIndex, list[tuple[Lane, Span]]],
    ) -> bool:
        """Send a look, and replace the `given` spans by those found. False if it is of no use."""
        indexes, now = self._shelf.indexes, time.monotonic()
        new = set(only or ()) - self._keys if self._shelf.on_demand else set()
        params = {f"spans{n}": statements.encode(*each) for n, each in enumerate(given.items())}
        params |= {**self.moment, "new": texts(new), "most": str(MOST_SPANS)}
        params["newest_replica"] = str(horizon.newest_replica)
        with db.savepoint_if_needed():
            rows = fetch(db.connection(), sql, params, often=True)
        if len(rows) == MOST_SPANS or not self._note_moment(*min(rows, key=lambda r: r[0])[1]):
            return False
        self._keys |= new
        if new:  # These keys were read from their heads, and starting afresh would repeat that.
            self._afresh_at += horizon.rest_after(now)
        found: dict[tuple[WaitingIndex, Lane], list[Span]] = defaultdict(list)
        for n, lane, first, id, last, place in rows:
            first, last = first and first.replace(tzinfo=UTC), last and last.replace(tzinfo=UTC)
            if place:
                lane, was = given[indexes[n]][place - 1]
                found[indexes[n], lane].append(Span(first, id, last, was.found_at))
            elif n >= 0 and (not self._shelf.on_demand or lane[0] in self._keys):
                found[indexes[n], tuple(lane)].append(Span(first, id, last, now))
        trimmed = {(index, lane) for index, own in given.items() for lane, _ in own}
        for key in trimmed | found.keys():
            self._update(*key, found.get(key, []), now, is_trimmed=key in trimmed)
        return True

    def _note_moment(self, next_id: int, open_ids: list[int], server: Any, mixed: bool) -> bool:
        if mixed:
            horizon.distrust()
        # After a failover, the new server gives out again the ids of transactions that it has lost.
        goes_on = not self.moment or (server == self._server and next_id >= self.moment["next"])
        self.moment = {"next": next_id, "open": array([*filter(None, open_ids)])}
        self._server = server
        return goes_on and not mixed

    def _update(
        self, index: WaitingIndex, lane: Lane, found: list[Span], now: float, *, is_trimmed: bool
    ) -> None:
        groups, name = self._spans[index], lane[0] if lane else None
        group = groups.setdefault(name, {})
        before = group.pop(lane, [])
        most = 50 if index.has_stragglers else 4
        if own := spans.joined(found if is_trimmed else before + found, now, most):
            if is_trimmed and (index.has_stragglers or lane in self.claimed_from):
                own = spans.halve_if_stuck(before, own)
            group[lane] = own
        elif not group:
            del groups[name]
        self.claimed_from.discard(lane)
        if is_trimmed:
            del self._passed[name]


def are_in_use() -> bool:
    """Whether this thread should scan by bookmarks. Only our background threads do."""
    return horizon.is_held() and db.in_loop()


def _kept(shelf: Shelf) -> Bookmarks:
    kept = state_of(db.connection()).bookmarks
    if not has_begun(shelf):
        kept[shelf] = Bookmarks(shelf)
    found: Bookmarks = kept[shelf]
    return found


def has_begun(shelf: Shelf) -> bool:
    """Whether this thread has used the shelf since bookmarks last came into use."""
    kept = state_of(db.connection()).bookmarks
    return shelf in kept and kept[shelf].period == horizon.period


def look(shelf: Shelf, only: Collection[Any] | None = None) -> Bookmarks | None:
    """Bring this thread's bookmarks up to date. Returns None if it has to scan without them.

    `only` names the queues or limit keys that matter now; the spans of others are not trimmed. A
    transaction that changes waiting rows and then looks must be inside `forgotten_on_error()`.
    """
    if not are_in_use():
        return None
    db.connection().ensure_connection()
    (marks := _kept(shelf)).look(only)
    return marks if marks.is_usable else None


def last_look(shelf: Shelf) -> Bookmarks | None:
    """Return this thread's bookmarks as they are, or None if it has to scan without them."""
    return marks if are_in_use() and (marks := _kept(shelf)).is_usable else None


def past_the_dead(
    index: WaitingIndex, only: Collection[Any] | None = None, shelf: Shelf = FOR_HOUSEKEEPING
) -> Q:
    """Return a filter that skips the dead entries at an index's head, as of the last look."""
    if (marks := last_look(shelf)) is None:
        return Q()
    earliest = marks.earliest(index, only)
    return Q(**{f"{index.time}__gte": earliest}) if earliest else Q(pk__in=[])


def each_due_span(index: WaitingIndex, now: datetime) -> list[Q]:
    """Return filters that together match an index's live entries up to `now`, and few dead ones."""
    if (marks := last_look(FOR_HOUSEKEEPING)) is None:
        return [Q()]
    due = (span for _, span in marks.of(index) if span.first <= now)
    return [Q(**{f"{index.time}__range": (span.first, span.last)}) for span in due]


@contextmanager
def forgotten_on_error() -> Iterator[None]:
    """Drop this thread's bookmarks if the block raises, since its changes are then rolled back."""
    try:
        yield
    except BaseException:
        state_of(db.connection()).bookmarks.clear()
        raise
