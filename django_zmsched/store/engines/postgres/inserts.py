import json
from collections.abc import Collection
from datetime import UTC, datetime
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any

from ....models import Arrival, Job
from ....models.schema import TRANSACTION_ID
from ... import db
from ...records import Row
from ..sql import FRESH, INSTANTS, JOB

#: An insert has `Arrival` rows if it has `_MANY` jobs, and `_EACH` for each such row.
_MANY, _EACH = 100, 8
_LANE = itemgetter("queue", "name", "priority")
_ARRIVE = f"""WITH arrived AS (
    INSERT INTO {Arrival._meta.db_table} (queue, name, priority, at, first_id, stamp)
    SELECT q, n, p, %s::timestamptz, id, {TRANSACTION_ID}
    FROM json_to_recordset(%s::json) lane (q text, n text, p int, id uuid))"""


def insert(connection: Any, rows: list[Row]) -> set[str]:
    """Insert many rows and return the new ids. A value that all rows share is sent only once."""
    shared: Row = dict(FRESH)
    arrays = {}
    for column in sorted(set().union(*rows)):
        values = list(map(dict.get, rows, repeat(column)))
        if values.count(values[0]) == len(values):
            shared[column] = values[0]
        else:
            arrays[column] = json.dumps(values, default=datetime.isoformat)
    if arrivals := _arrivals(rows, shared, arrays.keys()):
        shared["stamp"] = None
    cast = {field.column: field.cast_db_type(connection) for field in Job._meta.fields}
    selected = [*(f"%s::{cast[c]}" for c in shared), *(f"{c}::{cast[c]}" for c in arrays)]
    sources = ", ".join(["json_array_elements_text(%s::json)"] * len(arrays))
    sql = (
        f"INSERT INTO {JOB} ({', '.join([*shared, *arrays])}) SELECT {', '.join(selected)} "
        f"FROM ROWS FROM ({sources}) AS chunk ({', '.join(arrays)})"
    )
    params = [*shared.values(), *arrays.values()]
    if arrivals:
        sql, params = f"{_ARRIVE} {sql}", [shared["next_attempt_at"], json.dumps(arrivals), *params]
    with connection.cursor() as cursor:
        if "key_scope" not in rows[0]:
            cursor.execute(sql, params)
            return {row["id"] for row in rows}
        conflict = db.vendor().skip_taken_keys
        cursor.execute(f"{sql} {conflict} RETURNING replace(id::text, '-', '')", params)
        return {id for (id,) in cursor.fetchall()}


def _arrivals(rows: list[Row], shared: Row, varying: Collection[str]) -> list[Row]:
    """Return the `Arrival` rows that can stand for these jobs' stamps, if that saves anything."""
    is_plain = not any(shared.get(each) or each in varying for each in ("key_scope", "expires_at"))
    is_due_now = shared.get("next_attempt_at") == shared.get("enqueued_at", "")
    if not (is_plain and is_due_now and shared.get("stage") == "ready" and len(rows) >= _MANY):
        return []
    # Later items win, so the reversed order leaves each lane with its least id.
    by_id = sorted(rows, key=itemgetter("id"), reverse=True)
    first = {_LANE(row): row["id"] for row in by_id}
    if len(first) * _EACH > len(rows):
        return []
    return [{"q": q, "n": name, "p": p, "id": id} for (q, name, p), id in first.items()]


def insert_due_now(connection: Any, row: Row) -> Row:
    """Insert a job that is due at once, without first asking the time. Returns the stored row."""
    given = {column: value for column, value in row.items() if column not in INSTANTS}
    with connection.cursor() as cursor:
        cursor.execute(_insert_due_now(tuple(given)), [*given.values()])
        return row | dict.fromkeys(INSTANTS, cursor.fetchone()[0].astimezone(UTC))


@lru_cache
def _insert_due_now(given: tuple[str, ...]) -> str:
    values = {
        **dict.fromkeys(given, "%s"),
        **dict.fromkeys(INSTANTS, "statement_timestamp()"),
        # These constants need no escaping, and are inlined because each parameter costs time.
        **{column: f"'{value}'" for column, value in FRESH.items()},
    }
    return (
        f"INSERT INTO {JOB} ({', '.join(values)}) VALUES ({', '.join(values.values())}) "
        "RETURNING due_at"
    )
