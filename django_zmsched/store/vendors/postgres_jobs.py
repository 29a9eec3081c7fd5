"""PostgreSQL's statements for the hot paths: one round trip each, with no session state."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from django.db.models import QuerySet

from ... import compat
from ...models import Job, PausedQueue
from ..records import Claim, Success
from .base import set_done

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

READY_NAMES = f"""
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
        state = 'running', token = token + 1, claim_id = %(claim_id)s, replica = %(replica)s,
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
        ) line (ctid, bytes_ahead) WHERE bytes_ahead < %(most_bytes)s
    ))
    RETURNING priority, next_attempt_at, {", ".join(Claim._fields)}
)
SELECT id::text, {", ".join(Claim._fields[1:])} FROM claimed
ORDER BY priority DESC, next_attempt_at, claimed.id
"""

_DONE = set_done(
    attempts="attempts + 1",
    now=_NOW,
    result="success.result",
    progress="success.progress",
    dedupe_seconds="success.seconds",
)
# The state is tested outside the lookup, where the planner cannot prefer an index on it.
COMPLETE = f"""
WITH done AS (UPDATE {JOB} job SET {_DONE}
FROM ROWS FROM (
    unnest(%(ids)s::uuid[]), unnest(%(tokens)s::int[]), unnest(%(claim_ids)s::bigint[]),
    json_array_elements_text(%(results)s::json), json_array_elements_text(%(progresses)s::json),
    unnest(%(seconds)s::bigint[])
) WITH ORDINALITY AS success (id, token, claim_id, result, progress, seconds, place), LATERAL (
    SELECT ctid, token, claim_id, state FROM {JOB} WHERE id = success.id
    LIMIT 1 FOR UPDATE SKIP LOCKED
) held
WHERE job.ctid = held.ctid AND held.state = 'running'
    AND held.token = success.token AND held.claim_id = success.claim_id
RETURNING success.place)
SELECT place FROM generate_series(1, %(count)s) place WHERE place NOT IN (SELECT place FROM done)
"""


def fetch(connection: Any, sql: str, params: Mapping[str, Any]) -> list[Any]:
    """Several statements in one message are one transaction, which suits PgBouncer too."""
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if driver := getattr(connection.Database, "adapters", None):
            # psycopg's own reader is in C. Django's adds a call in Python to each instant.
            cursor.adapters.register_loader("timestamptz", driver.get_loader(_TIMESTAMPTZ, 0))
        if getattr(connection, "zmsched_role", None) == "loop":
            cursor.execute(_BY_INDEX + sql, params)
        else:
            # The planner's settings would last as long as the caller's transaction. And the
            # caller's connection may bind on the server, which cannot infer all these types.
            cursor.execute(connection.ops.compose_sql(sql, params))
        while cursor.description is None:  # psycopg 3 starts at the first result, 2 at the last.
            cursor.nextset()
        return list(cursor.fetchall())


def complete(connection: Any, successes: Sequence[Success], now: datetime | None) -> list[Success]:
    """Returns those that it did not write."""
    claims, results, progresses, seconds = zip(*successes, strict=True)
    params = {
        "now": now,
        "count": len(successes),
        "ids": _array([each.id for each in claims]),
        "tokens": _array([each.token for each in claims]),
        "claim_ids": _array([each.claim_id for each in claims]),
        # A short array is filled up with NULLs.
        "results": json.dumps(results if any(results) else []),
        "progresses": json.dumps(progresses if any(progresses) else []),
        "seconds": _array(seconds),
    }
    return [successes[place - 1] for (place,) in fetch(connection, COMPLETE, params)]


def _array(values: Sequence[object]) -> str:
    """Of values that need no quoting. The driver would adapt them one by one, in Python."""
    return f"{{{','.join(map(str, values))}}}"


def insert(
    connection: Any,
    rows: list[dict[str, Any]],
    columns: list[str],
    constants: Mapping[str, Any],
    conflict: str,
) -> set[str]:
    """Most columns are the same throughout a chunk, and those are sent and parsed once."""
    shared, arrays = dict(constants), {}
    for column in columns:
        values = [row.get(column) for row in rows]
        if values.count(values[0]) == len(values):
            shared[column] = values[0]
        else:
            arrays[column] = json.dumps(values, default=datetime.isoformat)
    cast = {field.column: field.cast_db_type(connection) for field in Job._meta.fields}
    selected = [*(f"%s::{cast[c]}" for c in shared), *(f"{c}::{cast[c]}" for c in arrays)]
    sources = ", ".join(["json_array_elements_text(%s::json)"] * len(arrays))
    sql = (
        f"INSERT INTO {JOB} ({', '.join([*shared, *arrays])}) SELECT {', '.join(selected)} "
        f"FROM ROWS FROM ({sources}) AS chunk ({', '.join(arrays)})"
    )
    params = [*shared.values(), *arrays.values()]
    with connection.cursor() as cursor:
        if not conflict:
            cursor.execute(sql, params)
            return {row["id"] for row in rows}
        cursor.execute(f"{sql} {conflict} RETURNING replace(id::text, '-', '')", params)
        return {id for (id,) in cursor.fetchall()}


def insert_due_now(connection: Any, row: Mapping[str, Any]) -> dict[str, datetime]:
    """The commonest enqueue, without first asking the time. Returns the columns that it set."""
    with connection.cursor() as cursor:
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


def lock_shared(jobs: QuerySet[Job]) -> Job | None:
    """Lock a job against claims, while other callers may lock it alike."""
    sql, params = compat.sql_of(jobs)
    return next(iter(Job.objects.using(jobs.db).raw(f"{sql} FOR KEY SHARE", params)), None)
