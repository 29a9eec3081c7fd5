"""What PostgreSQL's own statements share. Each is one round trip."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import Error

from ...models import AdmissionRequest, Job
from . import postgres_prepared

JOB = Job._meta.db_table
NOW = "coalesce(%(now)s::timestamptz, statement_timestamp())"
IN_LINE = "priority DESC, next_attempt_at, id"
REQUEST_ADMISSION = f"""
INSERT INTO {AdmissionRequest._meta.db_table} (limit_key, limit_name, at)
SELECT DISTINCT limit_key, split_part(limit_key, ':', 1), {NOW}"""

# A queue's statistics are always stale. Told that an index is empty, the planner would read and
# sort the whole backlog for each claim.
_BY_INDEX = """
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
SET LOCAL enable_incremental_sort = off; SET LOCAL jit = off;
SET LOCAL plan_cache_mode = force_generic_plan;
"""
_TIMESTAMPTZ = 1184
Params = Mapping[str, Any] | list[Any]


def pending(stage: str) -> str:
    return f"{JOB} WHERE state = 'pending' AND stage = '{stage}'"


def still(stage: str) -> str:
    """For a row that has been found. Spelt so, no partial index can lure the planner away."""
    return f"state || ' ' || stage = 'pending {stage}'"


def idle_limit(seconds: float) -> str:
    """An expression that has the server end the transaction if it sits idle for so long."""
    milliseconds = min(max(int(seconds * 1000), 1), 2**31 - 1)
    return f"set_config('idle_in_transaction_session_timeout', '{milliseconds}', true)"


def first_of_each(name: str, rows: str, group: str, then_by: str = "") -> str:
    """A recursive query for the first row of each group in an index, at one seek each."""
    columns = f"{group}, {then_by}" if then_by else group
    last = ", ".join(f"{name}.{column}" for column in group.split(", "))
    return f"""{name} AS (
    (SELECT {columns} FROM {rows} ORDER BY {columns} LIMIT 1)
    UNION ALL
    SELECT following.* FROM {name}, LATERAL (
        SELECT {columns} FROM {rows} AND ({group}) > ({last}) ORDER BY {columns} LIMIT 1
    ) following
)"""


def fetch(connection: Any, sql: str, params: Params, *, often: bool = False) -> list[Any]:
    """A statement that a loop runs `often` is prepared, where it can be."""
    if not (often and _is_a_loops(connection)) or connection.in_atomic_block:
        return _fetch(connection, sql, params)
    try:
        return _fetch(connection, postgres_prepared.call_of(connection, sql), params)
    except Error as error:
        # The last: a migration has changed the type of a column that it returns.
        if sqlstate(error) not in (*postgres_prepared.SESSION_CHANGED, "0A000"):
            raise
    postgres_prepared.forbid(connection)
    return _fetch(connection, sql, params)


def _is_a_loops(connection: Any) -> bool:
    return getattr(connection, "zmsched_role", None) == "loop"


def sqlstate(error: Error) -> str | None:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


def _fetch(connection: Any, sql: str, params: Params) -> list[Any]:
    """Several statements in one message are one transaction, which suits PgBouncer too."""
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if driver := getattr(connection.Database, "adapters", None):
            # psycopg's own reader is in C. Django's adds a call in Python to each instant.
            cursor.adapters.register_loader("timestamptz", driver.get_loader(_TIMESTAMPTZ, 0))
        if _is_a_loops(connection):
            cursor.execute(_BY_INDEX + sql, params)
        else:
            # The planner's settings would last as long as the caller's transaction. And the
            # caller's connection may bind on the server, which cannot infer all these types.
            cursor.execute(connection.ops.compose_sql(sql, params))
        while cursor.description is None:  # psycopg 3 starts at the first result, 2 at the last.
            cursor.nextset()
        return list(cursor.fetchall())


def array(values: Sequence[object]) -> str:
    """Of values that need no quoting. The driver would adapt them one by one, in Python."""
    return f"{{{','.join(map(str, values))}}}"
