"""PostgreSQL's statements for the hot paths: one round trip each, with no session state."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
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
_NOW = "coalesce(%(now)s::timestamptz, statement_timestamp())"
_READY = f"{JOB} WHERE state = 'pending' AND stage = 'ready'"

LANES = f"""
WITH RECURSIVE lane AS (
    (SELECT queue, name FROM {_READY} ORDER BY queue, name LIMIT 1)
    UNION ALL
    SELECT following.* FROM lane, LATERAL (
        SELECT queue, name FROM {_READY} AND (queue, name) > (lane.queue, lane.name)
        ORDER BY queue, name LIMIT 1
    ) following
)
SELECT queue, name FROM lane WHERE queue NOT IN (SELECT name FROM {PausedQueue._meta.db_table})
"""

# FOR UPDATE, and no weaker lock, so that a row which a coalescing caller shares is skipped.
CLAIM = f"""
WITH claimed AS (
    UPDATE {JOB} SET
        state = 'running', token = token + 1, replica = %(replica)s,
        started_at = CASE WHEN %(to_run)s THEN {_NOW} END,
        key_scope = CASE WHEN coalesce_key IS NULL THEN key_scope END
    WHERE ctid = ANY(ARRAY(
        SELECT head.ctid FROM unnest(%(names)s::text[]) AS lane, LATERAL (
            SELECT ctid, priority, next_attempt_at, id
            FROM {_READY} AND queue = %(queue)s AND name = lane
            ORDER BY priority DESC, next_attempt_at, id LIMIT %(most)s
            FOR UPDATE SKIP LOCKED
        ) head
        ORDER BY priority DESC, next_attempt_at, id LIMIT %(most)s
    ))
    RETURNING priority, next_attempt_at, {", ".join(Claim._fields)}
)
SELECT id::text, {", ".join(Claim._fields[1:])} FROM claimed
ORDER BY priority DESC, next_attempt_at, claimed.id
"""

# The state is tested outside the lookup, where the planner cannot prefer an index on it.
COMPLETE = f"""
UPDATE {JOB} job SET
    state = 'done', attempts = attempts + 1, finished_at = {_NOW}, error_type = '', error = '',
    result_json = success ->> 2, dedupe_seconds = (success ->> 3)::bigint
FROM jsonb_array_elements(%(successes)s::jsonb) success, LATERAL (
    SELECT ctid, token, state FROM {JOB} WHERE id = (success ->> 0)::uuid
    LIMIT 1 FOR UPDATE SKIP LOCKED
) owned
WHERE job.ctid = owned.ctid AND owned.token = (success ->> 1)::int AND owned.state = 'running'
RETURNING success ->> 0
"""


def _by_index(sql: str, params: Mapping[str, Any]) -> list[Any]:
    """Several statements in one message are one transaction, which suits PgBouncer too."""
    link = db.connection()
    with link.cursor() as cursor, link.wrap_database_errors:
        cursor.execute(_BY_INDEX + sql, {"now": db.injected_now(), **params})
        while cursor.description is None:  # psycopg 3 starts at the first result, 2 at the last.
            cursor.nextset()
        return list(cursor.fetchall())


def lanes() -> list[tuple[str, str]]:
    return _by_index(LANES, {})


def claim(replica: str, queue: str, names: Sequence[str], most: int, to_run: bool) -> list[Claim]:
    params = {"replica": replica, "queue": queue, "names": list(names), "most": most}
    return list(map(Claim._make, _by_index(CLAIM, {**params, "to_run": to_run})))


def complete(successes: Sequence[tuple[Any, ...]]) -> set[str]:
    # One JSON text: the driver adapts arrays element by element, which is ten times slower.
    return {id for (id,) in _by_index(COMPLETE, {"successes": json.dumps(successes)})}


def insert(
    rows: list[dict[str, Any]], columns: list[str], constants: Mapping[str, Any], conflict: str
) -> set[str]:
    sql = (
        f"INSERT INTO {JOB} ({', '.join([*columns, *constants])}) "
        f"SELECT {', '.join([*columns, *['%s'] * len(constants)])} "
        f"FROM json_populate_recordset(NULL::{JOB}, %s::json)"
    )
    # Most rows of a chunk share their instants.
    params = [*constants.values(), json.dumps(rows, default=lru_cache(datetime.isoformat))]
    with db.connection().cursor() as cursor:
        if not conflict:
            cursor.execute(sql, params)
            return {row["id"] for row in rows}
        cursor.execute(f"{sql} {conflict} RETURNING replace(id::text, '-', '')", params)
        return {id for (id,) in cursor.fetchall()}


def share(jobs: QuerySet[Job]) -> Job | None:
    """Lock a job against claims, while other callers may lock it alike."""
    sql, params = jobs.query.get_compiler(db.alias()).as_sql()
    return next(iter(db.rows(Job).raw(f"{sql} FOR KEY SHARE", params)), None)
