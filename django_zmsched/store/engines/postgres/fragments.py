from ....models import AdmissionRequest
from ..sql import JOB

NOW = "coalesce(%(now)s::timestamptz, statement_timestamp())"
IN_LINE = "priority DESC, next_attempt_at, id"
REQUEST_ADMISSION = f"""
INSERT INTO {AdmissionRequest._meta.db_table} (limit_key, limit_name, at)
SELECT DISTINCT limit_key, split_part(limit_key, ':', 1), {NOW}"""


def pending(stage: str) -> str:
    return f"{JOB} WHERE state = 'pending' AND stage = '{stage}'"


def still(stage: str) -> str:
    """Return SQL that tests for `stage`, concatenated so that the planner uses no index for it."""
    return f"state || ' ' || stage = 'pending {stage}'"


def first_of_each(name: str, rows: str, group: str, then_by: str = "") -> str:
    """Return a recursive query for the first row of each group in an index, at one seek each."""
    columns = f"{group}, {then_by}" if then_by else group
    last = ", ".join(f"{name}.{column}" for column in group.split(", "))
    return f"""{name} AS (
    (SELECT {columns} FROM {rows} ORDER BY {columns} LIMIT 1)
    UNION ALL
    SELECT following.* FROM {name}, LATERAL (
        SELECT {columns} FROM {rows} AND ({group}) > ({last}) ORDER BY {columns} LIMIT 1
    ) following
)"""
