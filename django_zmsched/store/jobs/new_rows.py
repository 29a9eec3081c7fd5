import math
from datetime import datetime
from uuid import UUID

from ... import payloads
from ...common import ids
from ...declare import bulk, middleware
from ...declare.prepared import Prepared
from ...models import Job
from ...models.jobs import CLAIMABLE
from .. import db, encrypting, engines, requests, wakeups
from ..engines.sql import FRESH
from ..records import Row
from . import keys, lifecycle

Pair = tuple[Prepared, Row]

#: The columns of an existing job that take the values of a later enqueue which replaces it.
REPLACED = (
    *("queue", "priority", "payload_json", "metadata_json", "options_json", "correlation_id"),
    *("fair_key", "limit_key", "limit_keys_json", "bulk_group", "dedupe_seconds"),
)
_COLUMNS = [field.attname for field in Job._meta.fields]


def of(prepared: Prepared, now: datetime, batch_id: str | None = None) -> Row:
    due_at = prepared.due_at or (now + prepared.delay if prepared.delay else now)
    row = {
        "id": prepared.hex_id or ids.new(),
        "name": prepared.name,
        "queue": prepared.queue,
        "priority": prepared.priority,
        "stage": lifecycle.stage_for(due_at, now, prepared.limit_key, prepared.fair_key),
        "enqueued_at": now,
        "due_at": due_at,
        "next_attempt_at": due_at,
        "payload_json": prepared.payload_json,
        "dedupe_seconds": prepared.dedupe_seconds,
    }
    if key := prepared.key:
        kind = (
            "dedupe" if prepared.dedupe_key else "coalesce" if prepared.coalesce_key else "debounce"
        )
        row[f"{kind}_key"], row["key_digest"] = key, keys.digest(key)
        row["key_scope"] = keys.scope(prepared.name, kind)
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
        if prepared.limit_keys_json:
            row["limit_keys_json"] = prepared.limit_keys_json
    if prepared.fair_key:
        row["fair_key"] = prepared.fair_key
    if prepared.group is not None:
        context = bulk.context_of(prepared.metadata, middleware.tracing_keys())
        row["bulk_group"] = bulk.digest(prepared.group, context)
    if batch_id:
        row["batch_id"] = batch_id
    return encrypting.new_row(row) if prepared.encrypted else row


def is_ready(row: Row) -> bool:
    return row["stage"] in CLAIMABLE and not row.get("expires_at")


def announce(rows: list[Row], now: datetime) -> None:
    """Tell limits and workers of these new rows, once the caller commits."""
    requests.admission((row["limit_key"] for row in rows if row["stage"] == "held"), now)
    wakeups.announce(only_ready=all(map(is_ready, rows)))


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


def store_follower(prepared: Prepared, metadata_json: str, now: datetime) -> UUID:
    """Insert a job with metadata that is stored already, maybe encrypted. Returns its id."""
    store([row := of(prepared, now) | {"metadata_json": metadata_json}])
    announce([row], now)
    return UUID(row["id"])
