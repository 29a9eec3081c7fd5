from ....models import AdmissionRequest
from ....models.schema import TRANSACTION_ID
from ..sql import JOB

NOW = "coalesce(%(now)s::timestamptz, statement_timestamp())"
STAMP = f"stamp = {TRANSACTION_ID}"
IN_LINE = "priority DESC, next_attempt_at, id"
#: The stage of a job that waits only for a worker.
CLAIMABLE_STAGE = "CASE WHEN fair_key IS NULL THEN 'ready' ELSE 'turn' END"
REQUEST_ADMISSION = f"""
INSERT INTO {AdmissionRequest._meta.db_table} (limit_key, limit_name, at)
SELECT DISTINCT limit_key, split_part(limit_key, ':', 1), {NOW}"""


def pending(stage: str) -> str:
    return f"{JOB} WHERE state = 'pending' AND stage = '{stage}'"


def still(*stages: str) -> str:
    """Return an SQL condition that a job is still pending in one of these stages.

    The columns are compared as one concatenated string, so that the planner cannot use their index,
    and finds the row by the query's other condition.
    """
    listed = ", ".join(f"'pending {stage}'" for stage in stages)
    return f"state || ' ' || stage IN ({listed})"


def first_of_each(name: str, rows: str, group: str, then_by: str = "") -> str:
    """Return a recursive CTE called `name` that selects the first row of each group of `rows`.

    It does one index lookup for each group, instead of reading every row.
    """
    columns = f"{group}, {then_by}" if then_by else group
    last = ", ".join(f"{name}.{column}" for column in group.split(", "))
    return f"""{name} AS (
    (SELECT {columns} FROM {rows} ORDER BY {columns} LIMIT 1)
    UNION ALL
    SELECT following.* FROM {name}, LATERAL (
        SELECT {columns} FROM {rows} AND ({group}) > ({last}) ORDER BY {columns} LIMIT 1
    ) following
)"""
