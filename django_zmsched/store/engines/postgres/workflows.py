from typing import Any

from ....models import InboxItem, Step
from ....models.schema import TRANSACTION_ID
from ... import db
from ...records import StepWrite
from ...vendors.postgres_calls import idle_limit, send_last
from ..sql import ADVANCE, JOB, advance_params
from .fragments import NOW

_INBOX = InboxItem._meta.db_table

_ADD_STEP = f"""WITH marked AS ({ADVANCE} RETURNING id
), given AS (SELECT coalesce(%s::timestamptz, statement_timestamp()) AS at
), added AS (INSERT INTO {Step._meta.db_table}
    (job_id, name, use, kind, branch, finished_at, started_at,
        result_json, error_type, error_text, turn)
    SELECT id, %s::text, %s::int, %s::text, %s::text, at, at - %s::float8 * interval '1 second',
        %s::text, %s::text, %s::text, %s::int
    FROM marked, given
)"""

# Copies finished jobs' outcomes to the `InboxItem` rows of the parents and batches that wait for
# them. For each parent or batch, one of those rows gets a `notice_at`, which tells housekeeping to
# check that parent or batch.
DELIVER = f"""
WITH delivered AS (
    UPDATE {_INBOX} item SET state = child.state, value_json = child.result_json,
        error_type = child.error_type, error_text = child.error_text,
        notice_at = CASE WHEN child.is_first THEN {NOW} END,
        stamp = CASE WHEN child.is_first THEN {TRANSACTION_ID} END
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
LOCK_ENDED = f"""
SELECT id::text, octet_length(result_json) FROM {JOB}
WHERE awaited_at BETWEEN %(since)s::timestamptz AND {NOW} AND finished_at IS NOT NULL
AND result_json IS DISTINCT FROM %(pending)s
ORDER BY awaited_at LIMIT %(most)s FOR UPDATE SKIP LOCKED
"""


def add_step(connection: Any, write: StepWrite) -> bool:
    """Store a finished step in one statement. False if this worker has lost the job."""
    claim, now = write.claim, write.now or db.injected_now()
    params = [*advance_params(claim), now, *write.call, write.seconds, *write.point[:3]]
    sql = f"{_ADD_STEP} SELECT {idle_limit(write.lease)} FROM marked"
    return bool(send_last(connection, sql, [*params, claim.advanced().checkpoints]))
