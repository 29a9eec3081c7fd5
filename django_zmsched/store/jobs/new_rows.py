import math
from datetime import datetime
from uuid import UUID

from ... import payloads
from ...common import ids
from ...declare import bulk, middleware
from ...declare.prepared import Prepared
from ...models import Job
from .. import db, engines
from ..engines.sql import FRESH
from ..records import Row
from . import keys, lifecycle

Pair = tuple[Prepared, Row]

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
        row["key_scope"] = keys.scope(prepared.name, coalescing=coalescing)
    elif prepared.task_id:  # With no `key_scope`, the id is searchable but not unique.
        row["dedupe_key"], row["key_digest"] = prepared.task_id, keys.digest(prepared.task_id)
    if options_json := prepared.options.encode():
        row["options_json"] = options_json
        row["expires_at"] = lifecycle.expiry(prepared.options.expires, due_at)
    if prepared.metadata:
        row["metadata_json"] = payloads.encode(prepared.metadata, "metadata", math.inf)
    if prepared.correlation_id:
        row["correlation_id"] = prepared.correlation_id
    if prepared.limit_key:
        row["limit_key"] = prepared.limit_key
    if prepared.group is not None:
        context = bulk.context_of(prepared.metadata, middleware.tracing_keys())
        row["bulk_group"] = bulk.digest(prepared.group, context)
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
    """Insert jobs, and return the ids of those that were inserted.

    Either every row must have a `key_scope`, or no row may have one.
    """
    return engines.current().insert(rows) if rows else set()
