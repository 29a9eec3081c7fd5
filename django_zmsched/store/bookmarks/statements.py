"""PostgreSQL's statements that read an index within spans, or find the rows that are new in it."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from ...models import Arrival, Replica
from ...models.schema import STAMPED
from .indexes import READY, Shelf, WaitingIndex
from .spans import ANY_ID, Lane, Span

#: Matches the replicas of release 1.1, whose writes have no stamps.
UNSTAMPING = f"{Replica._meta.db_table} WHERE NOT serves ? 'stamps'"
_OPEN = "ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot())::text::bigint)"
_NEXT = "pg_snapshot_xmax(pg_current_snapshot())::text::bigint"
# Our own transaction is listed as open, since it may stamp rows after the look.
_MOMENT = f"""
SELECT -1, json_build_array(
    {_NEXT}, {_OPEN} || pg_current_xact_id_if_assigned()::text::bigint,
    pg_postmaster_start_time(), EXISTS (SELECT FROM {UNSTAMPING} AND id > %(newest_replica)s)
), NULL::timestamptz, NULL::text, NULL::timestamptz, NULL::int"""


def records(index: WaitingIndex, spans: Iterable[tuple[Lane, Span]]) -> list[dict[str, Any]]:
    """Describe spans in the form that `within` reads from JSON."""
    return [
        dict(
            zip(index.lane, lane, strict=True),
            first=span.first.isoformat(),
            id=span.id,
            last=span.last.isoformat(),
        )
        for lane, span in spans
    ]


def encode(index: WaitingIndex, spans: Iterable[tuple[Lane, Span]]) -> str:
    return json.dumps(records(index, spans))


def each_span(index: WaitingIndex, source: str) -> str:
    """Return a FROM item called `span`, given an SQL expression for the JSON of some spans."""
    lane = [f"{each} {'int' if each == 'priority' else 'text'}" for each in index.lane]
    columns = ", ".join([*lane, "first timestamptz", "id uuid", "last timestamptz"])
    return f"ROWS FROM (jsonb_to_recordset({source}) AS ({columns})) WITH ORDINALITY span"


def in_span(index: WaitingIndex, direction: str = "") -> str:
    """Return the FROM, WHERE and ORDER BY clauses that read the index within `span`."""
    time = index.time
    start = f"({time}, id) >= (span.first, span.id)" if index.by_id else f"{time} >= span.first"
    # If the lane has the state, a test for several states might be chosen to search the index.
    where = [] if "state" in index.lane else [index.where]
    where += [*(f"{each} = span.{each}" for each in index.lane), start, f"{time} <= span.last"]
    order = f"{time} {direction}" + f", id {direction}" * index.by_id
    return f"FROM {index.table} WHERE {' AND '.join(where)} ORDER BY {order}"


def within(index: WaitingIndex, source: str, columns: str, then: str = "") -> str:
    """Return a query for the rows in some spans, one span after another.

    `then` follows the query of each span, and may limit or lock its rows.
    """
    rows = f"SELECT {columns} {in_span(index)} {then}"
    return f"SELECT found.* FROM {each_span(index, source)}, LATERAL ({rows}) found"


def written_since(table: str, columns: str) -> str:
    """Return a query for the rows that were stamped by transactions that ended after a look.

    The parameters `open` and `next` are the transactions that were open at that look, and the
    first one that had not yet begun.
    """
    # Transactions that are still open are left out, or each look would read all that they wrote.
    ended = f"ARRAY(SELECT unnest(%(open)s::bigint[]) EXCEPT SELECT unnest({_OPEN}))"
    stamped = f"SELECT {columns} FROM {table} WHERE {STAMPED[table]}"
    # OFFSET 0 keeps outer conditions away, which could make the planner use another index.
    return f"""({stamped} AND stamp >= %(next)s::bigint AND stamp < (SELECT {_NEXT}) OFFSET 0)
        UNION ALL ({stamped} AND stamp = ANY({ended}) AND stamp < %(next)s::bigint OFFSET 0)"""


_ARRIVALS = written_since(
    Arrival._meta.db_table,
    "queue, name, priority, at AS next_attempt_at, first_id AS id, "
    "'pending' AS state, 'ready' AS stage",
)


@cache
def look(shelf: Shelf, *, afresh: bool) -> str:
    """Return the statement of a look: from the heads of the indexes, or else from the last look.

    Each row is a span: its index's number, its lane, its bounds, and its place among the spans
    that were given, or NULL if it is new. One more row describes the statement's snapshot.
    """
    tables = dict.fromkeys(index.table for index in shelf.indexes)
    written = [
        f"written_{table} AS MATERIALIZED ({written_since(table, _columns(shelf, table))})"
        for table in (() if afresh else tables)
    ]
    parts = ["SELECT * FROM moment"]
    for n, index in enumerate(shelf.indexes):
        if shelf.on_demand:
            of_key = f"{index.lane[0]} = key AND {index.where}"
            own = f"SELECT * FROM {index.table} WHERE {of_key} OFFSET 0"
            parts.append(_cover(n, index, f"unnest(%(new)s::text[]) key, LATERAL ({own}) own"))
        elif afresh:
            parts.append(_cover(n, index, index.table))
        if not afresh:
            # Rows that are far apart get spans of their own, since dead entries may lie between.
            second = f"date_trunc('second', least({index.time}, now() + interval '1 minute'))"
            parts += [_cover(n, index, f"written_{index.table}", second), _trim(n, index)]
        if index is READY and not afresh:
            parts.append(_cover(n, index, f"({_ARRIVALS}) arrived", index.time))
    named = ", ".join([f"moment AS ({_MOMENT})", *written])
    # The times are given in UTC, since those of the connection's zone may repeat in autumn.
    return f"""WITH {named}
    SELECT n, lane, first AT TIME ZONE 'UTC', id, last AT TIME ZONE 'UTC', place
    FROM ({" UNION ALL ".join(parts)}) found (n, lane, first, id, last, place) LIMIT %(most)s"""


def _columns(shelf: Shelf, table: str) -> str:
    own = [index for index in shelf.indexes if index.table == table]
    text = " ".join(f"id {each.where} {' '.join(each.lane)} {each.time}" for each in own).split()
    return ", ".join(each.column for each in own[0].model._meta.fields if each.column in text)


def _cover(n: int, index: WaitingIndex, rows: str, *groups: str) -> str:
    """Return a query that makes one span of the `rows` in each lane, or in each of its `groups`."""
    id = 'min(id::text COLLATE "C")' if index.by_id else f"'{ANY_ID}'"
    return f"""
    SELECT {n}, json_build_array({", ".join(index.lane)}), min({index.time}), {id},
        max({index.time}), NULL
    FROM {rows} WHERE {index.where}
    GROUP BY {", ".join([*index.lane, *groups]) or "()"} HAVING count(*) > 0"""


def _trim(n: int, index: WaitingIndex) -> str:
    """Return a query that shrinks the given spans to their live rows, and drops the empty ones."""
    id = "id::text" if index.by_id else f"'{ANY_ID}'::text"
    return f"""
    SELECT {n}, NULL, head.at, head.place,
        (SELECT {index.time} {in_span(index, "DESC")} LIMIT 1), span.ordinality::int
    FROM {each_span(index, f"%(spans{n})s::jsonb")},
    LATERAL (SELECT {index.time} AS at, {id} AS place {in_span(index)} LIMIT 1) head"""
