"""PostgreSQL's statements that accept jobs."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from itertools import repeat
from typing import Any

from django.db.models import QuerySet

from ... import compat
from ...models import Job
from .postgres_sql import JOB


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
        values = list(map(dict.get, rows, repeat(column)))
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


def insert_due_now(
    connection: Any, row: Mapping[str, Any], constants: Mapping[str, str | int]
) -> dict[str, datetime]:
    """The commonest enqueue, without first asking the time. Returns the columns that it set.

    The `constants` need no escaping. They go into the SQL, since each parameter costs time.
    """
    with connection.cursor() as cursor:
        given = {column: value for column, value in row.items() if column not in _INSTANTS}
        cursor.execute(_insert_due_now(tuple(given), tuple(constants.items())), [*given.values()])
        return dict.fromkeys(_INSTANTS, cursor.fetchone()[0].astimezone(UTC))


_INSTANTS = ("enqueued_at", "due_at", "next_attempt_at")


@lru_cache
def _insert_due_now(given: tuple[str, ...], constants: tuple[tuple[str, str | int], ...]) -> str:
    values = {
        **dict.fromkeys(given, "%s"),
        **dict.fromkeys(_INSTANTS, "statement_timestamp()"),
        **{column: f"'{value}'" for column, value in constants},
    }
    return (
        f"INSERT INTO {JOB} ({', '.join(values)}) VALUES ({', '.join(values.values())}) "
        "RETURNING due_at"
    )


def lock_shared(jobs: QuerySet[Job]) -> Job | None:
    """Lock a job against claims, while other callers may lock it alike."""
    sql, params = compat.sql_of(jobs)
    return next(iter(Job.objects.using(jobs.db).raw(f"{sql} FOR KEY SHARE", params)), None)
