"""PostgreSQL's statements that read an index only within the spans that they are given."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from ...bookmarks.indexes import HELD, IN_TURN, IN_USE, LATER, READY, USERS, WaitingIndex
from ...bookmarks.spans import Lane, Span
from ...bookmarks.statements import encode, within, written_since
from ..sql import JOB
from . import claims, stages, turns
from .fragments import IN_LINE, pending

_SPANS = "%(spans)s::jsonb"
_TAKE = f"LIMIT %(most)s {claims.LOCK}"

FIRST_READY = {
    free: f"""WITH chosen AS ({within(READY, _SPANS, claims.CHOICE, then)} LIMIT %(most)s)
    SELECT * FROM chosen"""
    for free, then in ((False, "LIMIT %(each)s"), (True, f"LIMIT %(each)s {claims.LOCK}"))
}
FIRST_IN_TURN = {
    free: f"""WITH chosen AS (
        {within(IN_TURN, _SPANS, turns.ENTRANT, f"LIMIT %(each)s {claims.LOCK * free}")}
    ) SELECT * FROM chosen"""
    for free in (False, True)
}
USERS_OF_KEYS = within(USERS, _SPANS, "id, limit_key, line")
PROMOTE = stages.promoting(f"{within(LATER, _SPANS, 'ctid', _TAKE)} LIMIT %(most)s")

_USER = stages.USING
#: Jobs may have been let through or claimed since the look, so this reads the stamps once more.
JOBS_IN_USE = f"""{within(IN_USE, _SPANS, _USER)}
UNION SELECT {_USER} FROM ({written_since(JOB, f"{_USER}, state, stage")}) written
WHERE limit_key = ANY(%(keys)s::text[]) AND {IN_USE.where}"""

_KEYS = "SELECT limit_key FROM unnest(%(keys)s::text[]) room (limit_key) WHERE"
HOLDING = {
    False: f"{_KEYS} ({within(HELD, stages.LINE_SPANS, 'true', 'LIMIT 1')} LIMIT 1)",
    True: f"""{_KEYS} (
        SELECT stage FROM {JOB} WHERE id = ({stages.next_in_order(by_spans=True)})
    ) = 'held'""",
}

_CLAIMED = f"{claims.PLACE}, {claims.SIZE}"
_FROM_EACH = claims.claiming(f"""
    {within(READY, _SPANS, _CLAIMED, _TAKE)}
    WHERE span.queue NOT IN {claims.PAUSED} ORDER BY {IN_LINE}""")


@lru_cache(maxsize=32)
def _merging(spans: int) -> str:
    merged = " UNION ALL ".join(
        f"(SELECT {claims.PLACE} FROM {pending('ready')} "
        f"AND queue = %(queue)s AND name = %(name{n})s AND priority = %(priority)s "
        f"AND (next_attempt_at, id) >= (%(first{n})s::timestamptz, %(id{n})s::uuid) "
        f"AND next_attempt_at <= %(last{n})s::timestamptz ORDER BY next_attempt_at, id)"
        for n in range(spans)
    )
    return claims.claiming_merged(f"SELECT * FROM ({merged}) every ORDER BY next_attempt_at, id")


def claim(connection: Any, spans: Sequence[tuple[Lane, Span]], most: int) -> claims.Statement:
    """Return the claim of the first jobs in these spans.

    If more than a few jobs are wanted, the spans must all be of one queue and priority.
    """
    if most <= claims.FEW or len(spans) == 1:
        return _FROM_EACH, {"spans": encode(READY, spans), "most": most}
    (queue, _, priority), count = spans[0][0], claims.padded(connection, len(spans))
    params = {"queue": queue, "priority": priority, "most": most}
    for n, each in zip_longest(range(count), spans):
        values = (each[0][1], *each[1][:3]) if each else [None] * 4
        params |= zip((f"name{n}", f"first{n}", f"id{n}", f"last{n}"), values, strict=True)
    return _merging(count), params


def count(index: WaitingIndex) -> str:
    rows = within(index, _SPANS, "queue", "OFFSET 0")
    return f"""SELECT count(*) FROM (
        {rows} WHERE coalesce(found.queue = %(queue)s, true) LIMIT %(most)s) counted"""
