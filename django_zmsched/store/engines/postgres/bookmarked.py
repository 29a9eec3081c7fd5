"""The engine for PostgreSQL under an old snapshot. It reads indexes only within bookmarks.

Each method falls back on a plain scan when its thread has no bookmarks that it can use.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any
from uuid import UUID

from ....models import PausedQueue
from ... import db
from ...bookmarks import indexes, looks
from ...bookmarks.indexes import IN_USE, LATER, PUBLISHED, READY, WaitingIndex
from ...bookmarks.looks import Bookmarks
from ...bookmarks.spans import Lane, Span
from ...bookmarks.statements import encode, records
from ...lines import Line
from ...records import Claim, Holder, Place, Wanted
from ...vendors.postgres_calls import fetch, texts
from . import PostgresEngine, claims, within

Spans = list[tuple[Lane, Span]]
#: A small claim reads this many spans in one statement. The first jobs are in the first spans.
_AT_A_TIME = 64


class BookmarkedEngine(PostgresEngine):
    def ready_names(self, queue: str | None = None) -> dict[str, list[str]]:
        only = [queue] if queue else None
        if not (marks := looks.look(indexes.FOR_CLAIMS, only)):
            return super().ready_names(queue)
        found = defaultdict(list)
        for its_queue, name in sorted({lane[:2] for lane, _ in marks.heads(READY, only)}):
            found[its_queue].append(name)
        paused = set(db.rows(PausedQueue).values_list("name", flat=True)) if found else set()
        return {each: names for each, names in found.items() if each not in paused}

    def oldest_ready(self) -> Iterator[tuple[str, str, datetime]]:
        if not (marks := looks.look(indexes.FOR_CLAIMS)):
            return super().oldest_ready()
        return ((queue, name, at) for (queue, name, _), at in marks.heads(READY))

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
        if not (ready and later):
            return super().count_due(queue, now, most)
        count = _count(READY, ready.of(READY, [queue]), queue, most)
        return count + _count(LATER, _until(now, later.of(LATER, [queue])), queue, most - count)

    def count_published(self, queue: str | None = None) -> int:
        if not (marks := looks.look(indexes.FOR_RELAY)):
            return super().count_published(queue)
        return _count(PUBLISHED, marks.of(PUBLISHED), queue, None)

    def in_use(self, keys: Collection[str]) -> Iterable[tuple[Any, UUID, str, datetime | None]]:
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

    def _spans_of_limits(self, keys: Collection[str], *, ordered: bool) -> Mapping[str, str]:
        if not (marks := looks.look(shelf := indexes.FOR_WAITING_JOBS[ordered], keys)):
            return {}
        [index], line = shelf.indexes, defaultdict(list)
        # A higher priority comes first. An ordered limit has no priorities in its lanes.
        spans = sorted(marks.of(index, keys), key=lambda each: each[0][1:], reverse=True)
        for record in records(index, spans):
            line[record["limit_key"]].append(record)
        return {**marks.moment, "line": json.dumps(line)}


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
