"""PostgreSQL's statements for the hot paths: one round trip each, with no session state."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from django.db.models import QuerySet

from ..context import Claim
from ..models import Job, PausedQueue
from . import db

JOB = Job._meta.db_table

# A queue's statistics are always stale. Told that the ready index is empty, the planner would
# read and sort the whole backlog for each claim.
_BY_INDEX = (
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;"
)
_TIMESTAMPTZ = 1184
_NOW = "coalesce(%(now)s::timestamptz, statement_timestamp())"
_READY = f"{JOB} WHERE state = 'pending' AND stage = 'ready'"
_PAUSED = f"(SELECT name FROM {PausedQueue._meta.db_table})"
_IN_LINE = "priority DESC, next_attempt_at, id"

LANES = f"""
WITH RECURSIVE lane AS (
    (SELECT queue, name FROM {_READY} ORDER BY queue, name LIMIT 1)
    UNION ALL
    SELECT following.* FROM lane, LATERAL (
        SELECT queue, name FROM {_READY} AND (queue, name) > (lane.queue, lane.name)
        ORDER BY queue, name LIMIT 1
    ) following
)
SELECT queue, name FROM lane WHERE queue NOT IN {_PAUSED}
"""

# FOR UPDATE, and no weaker lock, so that a row which a coalescing caller shares is skipped.
CLAIM = f"""
WITH claimed AS (
    UPDATE {JOB} SET
        state = 'running', token = token + 1, replica = %(replica)s,
        started_at = CASE WHEN %(to_run)s THEN {_NOW} END,
        key_scope = CASE WHEN coalesce_key IS NULL THEN key_scope END
    WHERE %(queue)s NOT IN {_PAUSED} AND ctid = ANY(ARRAY(
        SELECT ctid FROM (
            SELECT head.ctid, sum(size) OVER (ORDER BY {_IN_LINE} ROWS UNBOUNDED PRECEDING) - size
            FROM unnest(%(names)s::text[]) AS lane, LATERAL (
                SELECT ctid, priority, next_attempt_at, id,
                    octet_length(payload_json) + coalesce(octet_length(metadata_json), 0) AS size
                FROM {_READY} AND queue = %(queue)s AND name = lane
                ORDER BY {_IN_LINE} LIMIT %(most)s
                FOR UPDATE SKIP LOCKED
            ) head
            ORDER BY {_IN_LINE} LIMIT %(most)s
        ) line (ctid, bytes_ahead) WHERE bytes_ahead < {db.BATCH_BYTES}
    ))
    RETURNING priority, next_attempt_at, {", ".join(Claim._fields)}
)
SELECT id::text, {", ".join(Claim._fields[1:])} FROM claimed
ORDER BY priority DESC, next_attempt_at, claimed.id
"""

# The state is tested outside the lookup, where the planner cannot prefer an index on it.
COMPLETE = f"""
WITH done AS (UPDATE {JOB} job SET
    state = 'done', attempts = attempts + 1, finished_at = {_NOW}, error_type = '', error = '',
    result_json = success.result, dedupe_seconds = success.seconds
FROM ROWS FROM (
    unnest(%(ids)s::uuid[]), unnest(%(tokens)s::int[]),
    json_array_elements_text(%(results)s::json), unnest(%(seconds)s::bigint[])
) AS success (id, token, result, seconds), LATERAL (
    SELECT ctid, token, state FROM {JOB} WHERE id = success.id LIMIT 1 FOR UPDATE SKIP LOCKED
) owned
WHERE job.ctid = owned.ctid AND owned.token = success.token AND owned.state = 'running'
RETURNING 1) SELECT count(*) FROM done
"""


def _by_index(sql: str, params: Mapping[str, Any]) -> list[Any]:
    """Several statements in one message are one transaction, which suits PgBouncer too."""
    link: Any = db.connection()
    with link.cursor() as cursor, link.wrap_database_errors:
        if driver := getattr(link.Database, "adapters", None):
            # psycopg's own reader is in C. Django's adds a call in Python to each instant.
            cursor.adapters.register_loader("timestamptz", driver.get_loader(_TIMESTAMPTZ, 0))
        cursor.execute(_BY_INDEX + sql, {"now": db.injected_now(), **params})
        while cursor.description is None:  # psycopg 3 starts at the first result, 2 at the last.
            cursor.nextset()
        return list(cursor.fetchall())


def lanes() -> list[tuple[str, str]]:
    return _by_index(LANES, {})


def claim(replica: str, queue: str, names: Sequence[str], most: int, to_run: bool) -> list[Claim]:
    params = {"replica": replica, "queue": queue, "names": list(names), "most": most}
    return list(map(Claim._make, _by_index(CLAIM, {**params, "to_run": to_run})))


def complete(successes: Sequence[tuple[str, int, str | None, int]]) -> int:
    ids, tokens, results, seconds = zip(*successes, strict=True)
    arrays = {"ids": _array(ids), "tokens": _array(tokens), "seconds": _array(seconds)}
    [(count,)] = _by_index(COMPLETE, {**arrays, "results": json.dumps(results)})
    return int(count)


def _array(values: Sequence[object]) -> str:
    """Of values that need no quoting. The driver would adapt them one by one, in Python."""
    return f"{{{','.join(map(str, values))}}}"


def insert(
    rows: list[dict[str, Any]], columns: list[str], constants: Mapping[str, Any], conflict: str
) -> set[str]:
    """Most columns are the same throughout a chunk, and those are sent and parsed once."""
    shared, arrays = dict(constants), {}
    for column in columns:
        values = [row.get(column) for row in rows]
        if values.count(values[0]) == len(values):
            shared[column] = values[0]
        else:
            arrays[column] = json.dumps(values, default=datetime.isoformat)
    link = db.connection()
    cast = {field.column: field.cast_db_type(link) for field in Job._meta.fields}
    selected = [*(f"%s::{cast[c]}" for c in shared), *(f"{c}::{cast[c]}" for c in arrays)]
    sources = ", ".join(["json_array_elements_text(%s::json)"] * len(arrays))
    sql = (
        f"INSERT INTO {JOB} ({', '.join([*shared, *arrays])}) SELECT {', '.join(selected)} "
        f"FROM ROWS FROM ({sources}) AS chunk ({', '.join(arrays)})"
    )
    params = [*shared.values(), *arrays.values()]
    with link.cursor() as cursor:
        if not conflict:
            cursor.execute(sql, params)
            return {row["id"] for row in rows}
        cursor.execute(f"{sql} {conflict} RETURNING replace(id::text, '-', '')", params)
        return {id for (id,) in cursor.fetchall()}


def insert_due_now(row: Mapping[str, Any]) -> dict[str, datetime]:
    """The commonest enqueue, without first asking the time. Returns the columns that it set."""
    with db.connection().cursor() as cursor:
        given = {column: value for column, value in row.items() if column not in _INSTANTS}
        cursor.execute(_insert_due_now(tuple(given)), [*given.values()])
        return dict.fromkeys(_INSTANTS, cursor.fetchone()[0].astimezone(UTC))


_INSTANTS = ("enqueued_at", "due_at", "next_attempt_at")


@lru_cache
def _insert_due_now(columns: tuple[str, ...]) -> str:
    values = ["%s"] * len(columns) + ["statement_timestamp()"] * len(_INSTANTS)
    return (
        f"INSERT INTO {JOB} ({', '.join(columns + _INSTANTS)}) VALUES ({', '.join(values)}) "
        "RETURNING due_at"
    )


def share(jobs: QuerySet[Job]) -> Job | None:
    """Lock a job against claims, while other callers may lock it alike."""
    sql, params = jobs.query.get_compiler(db.alias()).as_sql()
    return next(iter(db.rows(Job).raw(f"{sql} FOR KEY SHARE", params)), None)
