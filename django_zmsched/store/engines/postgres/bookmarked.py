"""The engine for PostgreSQL under an old snapshot. It reads indexes only within bookmarks.

Each method falls back on a plain scan when its thread has no bookmarks that it can use.
"""

import heapq
import json
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby

from ....models import PausedQueue
from ... import db
from ...bookmarks import indexes, looks
from ...bookmarks.indexes import IN_TURN, IN_USE, LATER, PUBLISHED, READY, USERS, WaitingIndex
from ...bookmarks.looks import Bookmarks
from ...bookmarks.spans import Lane, Span
from ...bookmarks.statements import encode, records
from ...lines import Line
from ...records import Claim, Entrant, Holder, InUse, Level, Names, Place, Wanted
from ...vendors.postgres_calls import fetch, texts
from . import PostgresEngine, claims, within

Spans = list[tuple[Lane, Span]]
#: A small claim reads this many spans in one statement. The first jobs are in the first spans.
_AT_A_TIME = 64
#: A scan that finds nothing in more seconds than this has probably read many dead entries.
_SLOW = 0.02


class BookmarkedEngine(PostgresEngine):
    def ready_names(self, queue: str | None = None) -> dict[str, Names]:
        only = [queue] if queue else None
        if not (marks := looks.look(indexes.FOR_CLAIMS, only)):
            return super().ready_names(queue)
        found: dict[str, Names] = defaultdict(lambda: Names([], []))
        for its_queue, name in sorted({lane[:2] for lane, _ in marks.heads(READY, only)}):
            found[its_queue].plain.append(name)
        for its_queue, name in _fair_names():
            if queue in (None, its_queue):
                found[its_queue].fair.append(name)
        paused = set(db.rows(PausedQueue).values_list("name", flat=True)) if found else set()
        return {each: names for each, names in found.items() if each not in paused}

    def top_level(self, queue: str, names: Sequence[str], below: int) -> int | None:
        if not (marks := looks.last_look(indexes.FOR_TURNS)):
            return super().top_level(queue, names, below)
        levels = {lane[1:] for lane in marks.lanes(IN_TURN)}
        own = (each for at, name, each in levels if at == queue and name in names and each < below)
        return max(own, default=None)

    def fair_keys(
        self, level: Level, names: Sequence[str], after: str, most: int
    ) -> list[tuple[str, str]]:
        if not (marks := looks.last_look(indexes.FOR_TURNS)):
            return super().fair_keys(level, names, after, most)
        wanted = {(level.queue, name, level.priority) for name in names}
        own = [
            (lane[0] <= after, lane[0], lane[2])
            for lane in marks.lanes(IN_TURN)
            if lane[1:] in wanted
        ]
        return [(key, name) for _, key, name in heapq.nsmallest(most * len(names), own)]

    def first_in_turn(
        self, level: Level, lanes: Sequence[tuple[str, str]], each: int, *, free: bool
    ) -> list[Entrant]:
        last = looks.last_look(indexes.FOR_TURNS)
        if not (marks := looks.look(indexes.FOR_TURNS, last.worth_trimming() if last else [])):
            return super().first_in_turn(level, lanes, each, free=free)
        keys = {key for key, _ in lanes}
        wanted = {(key, level.queue, name, level.priority) for key, name in lanes}
        spans = [span for span in marks.of(IN_TURN, keys) if span[0] in wanted]
        marks.claimed_from |= wanted
        params = {"spans": encode(IN_TURN, spans), "each": each}
        found = fetch(db.connection(), within.FIRST_IN_TURN[free], params, often=True)
        marks.note_turns(keys, Counter(job[0] for job in found), each)
        return found

    def oldest_ready(self) -> Iterator[tuple[str, str, datetime]]:
        if not (marks := looks.look(indexes.FOR_CLAIMS)):
            return super().oldest_ready()
        plain = [(queue, name, at) for (queue, name, _), at in marks.heads(READY)]
        return iter([*plain, *self.oldest_in_turn()])

    def oldest_in_turn(self) -> Iterable[tuple[str, str, datetime]]:
        if not _fair_names():
            return []
        if not (marks := looks.look(indexes.FOR_TURNS)):
            return super().oldest_in_turn()
        return [(queue, name, at) for (_, queue, name, _), at in marks.heads(IN_TURN)]

    def first_ready(
        self, queue: str, names: Sequence[str], most: int, *, free: bool = False
    ) -> list[Place]:
        if not (marks := looks.look(indexes.FOR_CLAIMS, [queue])):
            return super().first_ready(queue, names, most, free=free)
        spans = _in_line(marks, Wanted(names, [queue], []))[: None if free else most]
        # The spans of one name follow each other, so reading them can stop at `most`.
        params = {"spans": encode(READY, spans), "each": most}
        params["most"] = most if len(names) == 1 else most * len(spans)
        rows = fetch(db.connection(), within.FIRST_READY[free], params, often=True)
        return [*map(Place._make, sorted(rows)[:most])]

    def claim(self, holder: Holder, queue: str, names: Sequence[str], most: int) -> list[Claim]:
        if not (marks := looks.look(indexes.FOR_CLAIMS, [queue])):
            return super().claim(holder, queue, names, most)
        return self._claim_within(holder, marks, Wanted(names, [queue], []), most)

    def claim_arrivals(self, holder: Holder, wanted: Wanted, most: int) -> tuple[list[Claim], bool]:
        if not (marks := looks.look(indexes.FOR_CLAIMS)):
            return super().claim_arrivals(holder, wanted, most)
        claimed = self._claim_within(holder, marks, wanted, most := min(most, claims.FEW))
        return claimed, len(claimed) < most and not claims.may_be_cut_short(claimed)

    def _claim_within(
        self, holder: Holder, marks: Bookmarks, wanted: Wanted, most: int
    ) -> list[Claim]:
        spans = _in_line(marks, wanted)
        if most <= claims.FEW:
            parts = list(db.slices(spans, _AT_A_TIME))
        else:  # A merge can sort only by time, so it takes one priority at a time.
            levels = (list(level) for _, level in groupby(spans, lambda each: each[0][2]))
            size = min(max(most, _AT_A_TIME), claims.MOST_MERGED)
            parts = [part for level in levels for part in db.slices(level, size)]
        claimed: list[Claim] = []
        for part in parts:
            statement = within.claim(db.connection(), part, most - len(claimed))
            claimed += (taken := self._claim(holder, *statement))
            names = {(each.queue, each.name) for each in taken}
            marks.claimed_from |= {lane for lane, _ in part if lane[:2] in names}
            if len(claimed) == most or claims.may_be_cut_short(claimed):
                break
        return claimed

    def due_lines(self, now: datetime, most: int) -> list[Line]:
        if not (marks := _housekeepers()):
            return super().due_lines(now, most)
        return [line for line, at in marks.heads(LATER) if at <= now][:most]

    def promote(self, now: datetime, most: int, line: Line | None) -> int:
        if not (marks := _housekeepers()):
            return super().promote(now, most, line)
        spans = marks.of(LATER, [line[0]] if line else None)
        due = _until(now, [each for each in spans if line in (None, each[0])])
        params = {"now": now, "most": most, "spans": encode(LATER, due)}
        with db.savepoint_if_needed():
            [(count,)] = fetch(db.connection(), within.PROMOTE, params, often=True)
        return int(count)

    def count_due(self, queue: str, now: datetime, most: int) -> int:
        ready, later = looks.look(indexes.FOR_CLAIMS, [queue]), _housekeepers()
        has_fair_keys = bool(_fair_names())
        fair = looks.look(indexes.FOR_TURNS, []) if has_fair_keys else None
        if not (ready and later) or (has_fair_keys and not fair):
            return super().count_due(queue, now, most)
        count = _count(READY, ready.of(READY, [queue]), queue, most)
        own = [each for each in fair.of(IN_TURN) if each[0][1] == queue] if fair else []
        count += _count(IN_TURN, own, queue, most - count)
        return count + _count(LATER, _until(now, later.of(LATER, [queue])), queue, most - count)

    def count_published(self, queue: str | None = None) -> int:
        if not (marks := looks.look(indexes.FOR_RELAY)):
            return super().count_published(queue)
        return _count(PUBLISHED, marks.of(PUBLISHED), queue, None)

    def in_use(self, keys: Collection[str]) -> Iterable[InUse]:
        if not (marks := looks.look(indexes.FOR_JOBS_IN_USE, keys)):
            return super().in_use(keys)
        spans = encode(IN_USE, marks.of(IN_USE, keys))
        params = {**marks.moment, "spans": spans, "keys": texts(keys)}
        return fetch(db.connection(), within.JOBS_IN_USE, params)

    def holding(self, keys: Collection[str], *, ordered: bool) -> list[str]:
        if not (keys and (line := self._spans_of_limits(keys, ordered=ordered))):
            return super().holding(keys, ordered=ordered)
        params = {**line, "keys": texts(keys)}
        return [key for (key,) in fetch(db.connection(), within.HOLDING[ordered], params)]

    def users(self, keys: Collection[str]) -> Iterable[tuple[int, str, str]]:
        if not (marks := looks.look(indexes.FOR_USERS, keys)):
            return super().users(keys)
        spans = encode(USERS, marks.of(USERS, keys))
        return fetch(db.connection(), within.USERS_OF_KEYS, {"spans": spans})

    def _spans_of_limits(self, keys: Collection[str], *, ordered: bool) -> Mapping[str, str]:
        return _spans_by_key(indexes.FOR_WAITING_JOBS[ordered], keys)

    def _spans_of_blocked(self, keys: Collection[str]) -> Mapping[str, str]:
        return _spans_by_key(indexes.FOR_BLOCKED_JOBS, keys)


def _spans_by_key(shelf: indexes.Shelf, keys: Collection[str]) -> Mapping[str, str]:
    if not (marks := looks.look(shelf, keys)):
        return {}
    [index], line = shelf.indexes, defaultdict(list)
    # A higher priority comes first. An ordered limit has no priorities in its lanes.
    spans = sorted(marks.of(index, keys), key=lambda each: each[0][1:], reverse=True)
    for record in records(index, spans):
        line[record[index.lane[0]]].append(record)
    return {**marks.moment, "line": json.dumps(line)}


def _fair_names() -> list[tuple[str, str]]:
    """Return each queue and name that may have claimable jobs with a fair key."""
    # A look reads every new stamp. So begin only when the index turns out to have entries.
    if looks.has_begun(shelf := indexes.FOR_TURNS) and (marks := looks.look(shelf, [])):
        return sorted({lane[1:3] for lane in marks.lanes(IN_TURN)})
    began = time.monotonic()
    found = fetch(db.connection(), claims.FAIR_NAMES, {}, often=True)
    if found or time.monotonic() - began > _SLOW:
        looks.look(shelf, [])
    return found


def _housekeepers() -> Bookmarks | None:
    """Return housekeeping's bookmarks, which it has brought up to date at the start of its turn."""
    return looks.last_look(indexes.FOR_HOUSEKEEPING) or looks.look(indexes.FOR_HOUSEKEEPING)


def _in_line(marks: Bookmarks, wanted: Wanted) -> Spans:
    """Return the spans of the wanted jobs, in the order in which their first jobs start."""
    names, spans = set(wanted.names), marks.of(READY, wanted.only)
    own = (each for each in spans if each[0][1] in names and each[0][0] not in wanted.but)
    return sorted(own, key=lambda each: (-each[0][2], each[1]))


def _until(now: datetime, spans: Spans) -> Spans:
    """Return the parts of the spans that are not in the future, earliest first."""
    due = sorted((each for each in spans if each[1].first <= now), key=lambda each: each[1])
    return [(lane, span._replace(last=min(span.last, now))) for lane, span in due]


def _count(index: WaitingIndex, spans: Spans, queue: str | None, most: int | None) -> int:
    params = {"spans": encode(index, spans), "queue": queue, "most": most}
    return int(fetch(db.connection(), within.count(index), params)[0][0]) if spans else 0
