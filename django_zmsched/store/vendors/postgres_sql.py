"""What PostgreSQL's own statements share. Each is one round trip."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from django.db import Error

from ...models import AdmissionRequest, Job

JOB = Job._meta.db_table
NOW = "coalesce(%(now)s::timestamptz, statement_timestamp())"
IN_LINE = "priority DESC, next_attempt_at, id"
REQUEST_ADMISSION = f"""
INSERT INTO {AdmissionRequest._meta.db_table} (limit_key, limit_name, at)
SELECT DISTINCT limit_key, split_part(limit_key, ':', 1), {NOW}"""

# A queue's statistics are always stale. Told that an index is empty, the planner would read and
# sort the whole backlog for each claim.
_BY_INDEX = "".join(
    f"SET LOCAL {setting} = off;"
    for setting in (
        *("enable_seqscan", "enable_bitmapscan", "enable_sort", "enable_incremental_sort"),
        "jit",
    )
)
_TIMESTAMPTZ = 1184
#: The statement is unknown or known already, as behind a pooler in disguise, or a column changed.
_NOT_AS_PREPARED = ("26000", "42P05", "0A000")


def pending(stage: str) -> str:
    return f"{JOB} WHERE state = 'pending' AND stage = '{stage}'"


def still(stage: str) -> str:
    """For a row that has been found. Spelt so, no partial index can lure the planner away."""
    return f"state || ' ' || stage = 'pending {stage}'"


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


def fetch(
    connection: Any, sql: str, params: Mapping[str, Any], *, often: bool = False
) -> list[Any]:
    """Planning takes longer than a small claim does, so a statement that runs `often` is prepared.

    Its plan must then be right for a table of any size, with any statistics.
    """
    if not (often and may_prepare(connection)):
        return _fetch(connection, sql, params)
    name, prepare, execute = _prepared(sql)
    try:
        if name not in connection.zmsched_prepared:
            with connection.cursor() as cursor:
                cursor.execute(prepare)
            connection.zmsched_prepared.add(name)
        return _fetch(connection, execute, params)
    except Error as error:
        if sqlstate(error) not in _NOT_AS_PREPARED:
            raise
    connection.zmsched_prepared = None
    return _fetch(connection, sql, params)


def may_prepare(connection: Any) -> bool:
    """Only on a loop's own connection, and never through a pooler, which shares sessions."""
    connection.ensure_connection()
    has_session = getattr(connection, "zmsched_prepared", None) is not None
    return has_session and not connection.in_atomic_block


@lru_cache
def _prepared(sql: str) -> tuple[str, str, str]:
    name = f"zmsched_{hashlib.sha256(sql.encode()).hexdigest()[:16]}"
    params = dict.fromkeys(re.findall(r"%\((\w+)\)s", sql))
    numbered = sql % {param: f"${n}" for n, param in enumerate(params, 1)}
    given = f"({', '.join(f'%({param})s' for param in params)})" if params else ""
    execute = f"SET LOCAL plan_cache_mode = force_generic_plan; EXECUTE {name}{given}"
    return name, f"PREPARE {name} AS {numbered}", execute


def sqlstate(error: Error) -> str | None:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


def _fetch(connection: Any, sql: str, params: Mapping[str, Any]) -> list[Any]:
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


def array(values: Sequence[object]) -> str:
    """Of values that need no quoting. The driver would adapt them one by one, in Python."""
    return f"{{{','.join(map(str, values))}}}"
