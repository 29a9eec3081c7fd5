"""PostgreSQL's statements for steps and children."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from ...models import InboxItem, Step
from . import postgres_prepared
from .postgres_sql import JOB, NOW, array, fetch

_INBOX = InboxItem._meta.db_table

#: Follows the fence, in `mark_and_commit`.
ADD_STEP = f""", given AS (SELECT coalesce(%s::timestamptz, statement_timestamp()) AS at
), added AS (INSERT INTO {Step._meta.db_table}
    (job_id, name, use, kind, finished_at, started_at, result_json, error_type, error_text)
    SELECT id, %s::text, %s::int, %s::text, at, at - %s::float8 * interval '1 second',
        %s::text, %s::text, %s::text
    FROM marked, given
)"""

# As when jobs are made done: a locked row is passed over, so that it holds up no other job.
_ADD_STEPS = f"""
WITH advanced AS (
    UPDATE {JOB} job SET checkpoints = step.written + 1, attempts = 0
    FROM json_to_recordset(%s::json) AS step (
        id uuid, token int, claim_id bigint, written int, name text, use int, kind text,
        seconds float8, result_json text, error_type text, error_text text
    ), LATERAL (
        SELECT ctid, token, claim_id, checkpoints FROM {JOB} WHERE id = step.id
        LIMIT 1 FOR UPDATE SKIP LOCKED
    ) held
    WHERE job.ctid = held.ctid AND held.token = step.token AND held.claim_id = step.claim_id
        AND coalesce(held.checkpoints, 0) = step.written
    RETURNING step.*
), added AS (
    INSERT INTO {Step._meta.db_table}
        (job_id, name, use, kind, finished_at, started_at, result_json, error_type, error_text)
    SELECT id, name, use, kind, statement_timestamp(),
        statement_timestamp() - seconds * interval '1 second', result_json, error_type, error_text
    FROM advanced
)
SELECT claim_id FROM advanced
"""
_ONE_PLAN = "SET LOCAL enable_seqscan = off; SET LOCAL plan_cache_mode = force_generic_plan;"

_LINK = f"""
INSERT INTO {_INBOX} (job_id, name, use, state, child_id, owned)
SELECT %s::uuid, %s::text, %s::int, 'awaited', id, owned
FROM unnest(%s::uuid[], %s::bool[]) WITH ORDINALITY AS child (id, owned, place) ORDER BY place
"""

# One notice for each parent is enough.
_DELIVER = f"""
WITH delivered AS (
    UPDATE {_INBOX} item SET state = child.state, value_json = child.result_json,
        error_type = child.error_type, error_text = child.error_text,
        notice_at = CASE WHEN child.is_first THEN {NOW} END
    FROM (
        SELECT link.ctid AS place, job.*,
            row_number() OVER (PARTITION BY link.job_id) = 1 AS is_first
        FROM unnest(%(ids)s::uuid[]) ended (id), LATERAL (
            SELECT state, result_json, error_type, error_text FROM {JOB} WHERE id = ended.id LIMIT 1
        ) job, LATERAL (
            SELECT ctid, job_id FROM {_INBOX} WHERE child_id = ended.id AND state || '' = 'awaited'
            OFFSET 0
        ) link
    ) child WHERE item.ctid = child.place
), told AS (UPDATE {JOB} SET awaited_at = NULL WHERE id = ANY(%(ids)s::uuid[]))
SELECT 1
"""
_ENDED = f"""
SELECT id::text FROM {JOB} WHERE awaited_at <= {NOW} AND finished_at IS NOT NULL
ORDER BY awaited_at LIMIT %(most)s FOR UPDATE SKIP LOCKED
"""


def add_steps(connection: Any, steps: Sequence[Mapping[str, Any]]) -> set[int]:
    """Of several jobs, each under its fence. Returns the claim ids of those that it added."""
    call = postgres_prepared.call_of(connection, _ADD_STEPS)
    with connection.wrap_database_errors:
        cursor = connection.connection.execute(f"{_ONE_PLAN} {call}", [json.dumps(steps)])
        while cursor.description is None:
            cursor.nextset()
        return {claim_id for (claim_id,) in cursor.fetchall()}


def link(
    connection: Any, job_id: str, name: str, use: int, children: Sequence[tuple[str, bool]]
) -> None:
    with connection.cursor() as cursor:
        cursor.execute(_LINK, [job_id, name, use, *map(array, zip(*children, strict=True))])


def deliver(connection: Any, now: datetime, most: int) -> int:
    """Two statements, so that the second sees the links of whoever held a lock before us."""
    ids = [id for (id,) in fetch(connection, _ENDED, {"now": now, "most": most})]
    if ids:
        fetch(connection, _DELIVER, {"now": now, "ids": array(ids)})
    return len(ids)
