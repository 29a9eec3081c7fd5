"""Builds the row of a new job, and stores such rows."""

import math
from datetime import datetime
from typing import Any
from uuid import UUID

from ... import payloads
from ...common import ids
from ...declare.prepared import Prepared
from ...models import Job
from .. import db
from ..vendors import postgres_inserts
from . import keys, lifecycle

#: A job's columns. Those that are absent are NULL, or as in `FRESH`.
Row = dict[str, Any]
Pair = tuple[Prepared, Row]

FRESH: dict[str, str | int] = {
    "state": "pending",
    "reason": "",
    "token": 0,
    "attempts": 0,
    "crashes": 0,
    "error_type": "",
    "error": "",
}
_COLUMNS = [field.attname for field in Job._meta.fields]


def of(prepared: Prepared, now: datetime, batch_id: str | None = None) -> Row:
    due_at = prepared.due_at or (now + prepared.delay if prepared.delay else now)
    row = {
        "id": prepared.hex_id or ids.new(),
        "name": prepared.name,
        "queue": prepared.queue,
        "priority": prepared.priority,
        "stage": lifecycle.stage_for(due_at, now, prepared.limit_key),
        "enqueued_at": now,
        "due_at": due_at,
        "next_attempt_at": due_at,
        "payload_json": prepared.payload_json,
        "dedupe_seconds": prepared.dedupe_seconds,
    }
    if key := prepared.dedupe_key or prepared.coalesce_key:
        coalescing = prepared.coalesce_key is not None
        row["coalesce_key" if coalescing else "dedupe_key"] = key
        row["key_digest"] = keys.digest(key)
        if prepared.holds_key:
            row["key_scope"] = keys.scope(prepared.name, coalescing=coalescing)
    if prepared.options:
        row["options_json"] = payloads.encode(prepared.options, "options")
        row["expires_at"] = lifecycle.expiry(prepared.options.get("expires"), due_at)
    if prepared.metadata:
        row["metadata_json"] = payloads.encode(prepared.metadata, "metadata", math.inf)
    if prepared.correlation_id:
        row["correlation_id"] = prepared.correlation_id
    if prepared.limit_key:
        row["limit_key"] = prepared.limit_key
    if batch_id:
        row["batch_id"] = batch_id
    return row


def is_ready(row: Row) -> bool:
    return row["stage"] == "ready" and not row.get("expires_at")


def as_job(row: Row) -> Job:
    stored = {**FRESH, **row, "id": UUID(row["id"])}
    job = Job.from_db(db.alias(), _COLUMNS, [*map(stored.get, _COLUMNS)])
    job.created = True
    return job


def store(rows: list[Row]) -> set[str]:
    """Insert the rows whose key is free, and return their ids. All have a key, or none has."""
    if not rows:
        return set()
    connection, vendor, keyed = db.connection(), db.vendor(), "key_scope" in rows[0]
    columns = sorted(set().union(*rows))
    # Not bulk_create(ignore_conflicts=True), which hides other errors on SQLite and MySQL.
    conflict = vendor.skip_taken_keys if keyed else ""
    if vendor.has_own_job_statements and len(rows) > 1:
        return postgres_inserts.insert(connection, rows, columns, FRESH, conflict)

    adapt = connection.ops.adapt_datetimefield_value
    values = [
        [adapt(row.get(each)) if each.endswith("_at") else row.get(each) for each in columns]
        + [*FRESH.values()]
        for row in rows
    ]
    sql = (
        f"INSERT INTO {Job._meta.db_table} ({', '.join([*columns, *FRESH])}) "
        f"VALUES ({', '.join(['%s'] * len(values[0]))}) {conflict}"
    )
    with connection.cursor() as cursor:
        if len(rows) == 1:
            cursor.execute(sql, values[0])
        else:
            cursor.executemany(sql, values)
        all_new = not keyed or (vendor.counts_new_rows and cursor.rowcount == len(rows))
    offered = [row["id"] for row in rows]
    if all_new:
        return set(offered)
    return {
        stored.hex
        for some in db.slices(offered)
        for stored in db.rows(Job).filter(pk__in=some).values_list("pk", flat=True)
    }
