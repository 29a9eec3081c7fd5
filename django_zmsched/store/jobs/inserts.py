"""Accepts jobs, in the caller's transaction."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from ... import payloads
from ...common import ids
from ...common.spool import SortedSpool
from ...declare.prepared import Prepared
from ...models import Job
from .. import db, wakeups
from ..vendors import postgres_inserts
from . import cascade, changes, joins, keys, lifecycle

#: A job's columns. Those that are absent are NULL, or as in `_FRESH`.
Row = dict[str, Any]
Pair = tuple[Prepared, Row]
T = TypeVar("T")

CHUNK = 2000
_FRESH: dict[str, str | int] = {
    "state": "pending",
    "reason": "",
    "token": 0,
    "attempts": 0,
    "crashes": 0,
    "error_type": "",
    "error": "",
}
_COLUMNS = [field.attname for field in Job._meta.fields]
_REPLACED = ["queue", "priority", "payload_json", "metadata_json", "options_json", "correlation_id"]


class Placed(NamedTuple):
    """The job that an enqueue has made, or has found under its key."""

    #: Hex ids: the one that a new job gets, and the job's.
    offered: str
    id: str
    #: The batch that the job was made for, if any.
    batch_id: UUID | None = None
    #: Whether it had been cancelled with its parent, and this caller has revived it.
    taken_over: bool = False

    @property
    def created(self) -> bool:
        return self.id == self.offered


def insert(prepared: Prepared) -> Job:
    keyed = prepared.holds_key and (prepared.dedupe_key or prepared.coalesce_key)
    if keyed or prepared.limit_key:
        return _insert_in_transaction(prepared)
    row = _insert_alone(prepared)
    wakeups.announce(only_ready=_is_ready(row))
    return _instance(row)


@db.retried
def _insert_alone(prepared: Prepared) -> Row:
    timeless = not (
        prepared.due_at or prepared.delay or "expires" in prepared.options or db.injected_now()
    )
    if timeless and db.vendor().has_own_job_statements:
        row = _row(prepared, datetime.now(UTC))
        return row | postgres_inserts.insert_due_now(db.connection(), row, _FRESH)
    _store([row := _row(prepared, db.now())])
    return row


def insert_many(
    jobs: Iterable[Prepared],
    batch_id: str | None = None,
    on_found: Callable[[list[Placed]], object] = lambda found: None,
) -> int:
    """Store all or none, and return how many are new. `on_found` hears of the others, in chunks.

    It is never retried, since `jobs` may be a generator.
    """
    created, chunks = 0, _chunks(jobs, _size)
    # The first chunk is checked before any SQL; on SQLite, too, it is made outside the lock.
    first = list(islice(chunks, 1))
    with db.write(), closing(SortedSpool[Pair]()) as keyed:
        for chunk in chain(first, chunks):
            now = db.now()
            rows = [_row(each, now, batch_id) for each in chunk]
            created += len(_store(plain := [row for row in rows if "key_scope" not in row]))
            _announce(plain, now)
            # Jobs with keys wait until all are known. Callers that take the same keys in the same
            # order wait for each other, and in any other order they could deadlock.
            keyed.add(
                (_key_order((each, row)), (replace(each, metadata={}), row))
                for each, row in zip(chunk, rows, strict=True)
                if "key_scope" in row
            )
        for pairs in _chunks(
            keyed, lambda pair: _size(pair[0]) + len(pair[1].get("metadata_json", ""))
        ):
            found = [each for each in _insert_pairs(pairs, now, batch_id or "") if not each.created]
            created += len(pairs) - len(found)
            on_found(found)
    return created


def _chunks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        if (size := size + size_of(item)) > db.BATCH_BYTES or len(chunk) == CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _size(prepared: Prepared) -> int:
    metadata = payloads.encode(prepared.metadata, "metadata", math.inf) if prepared.metadata else ""
    return len(prepared.payload_json) + len(metadata)


def _key_order(pair: Pair) -> str:
    return f"{pair[1]['key_digest']}{pair[1]['key_scope']}"


def insert_chunk(chunk: list[Prepared]) -> list[str]:
    """The ids of the new jobs, in order. Needs a transaction."""
    now = db.now()
    placed = _insert_pairs([(each, _row(each, now)) for each in chunk], now)
    return [each.id for each in placed if each.created]


def insert_awaited(jobs: Iterable[Prepared], parent: str, now: datetime) -> Iterator[list[Placed]]:
    """Store a workflow's children, a chunk at a time. Needs a transaction."""
    for chunk in _chunks(jobs, _size):
        pairs: list[Pair] = [(each, _row(each, now) | {"awaited_at": now}) for each in chunk]
        yield _insert_pairs(pairs, now, parent)


def _insert_pairs(pairs: list[Pair], now: datetime, asker: str = "") -> list[Placed]:
    """`asker` is the hex id of the workflow or the batch that will wait for these jobs, if any."""
    keyed = sorted((pair for pair in pairs if "key_scope" in pair[1]), key=_key_order)
    found = _repeats(keyed, now)
    new = [(each, row) for each, row in keyed if row["id"] not in found]
    _store([row for _, row in pairs if "key_scope" not in row])
    created = _store([row for each, row in new if not each.replace])
    for each, row in new:
        if row["id"] not in created and not (job := _insert_keyed(each, row, now)).created:
            found[row["id"]] = job
    placed = []
    for each, row in pairs:
        if (holder := found.get(row["id"])) is None:
            placed.append(Placed(row["id"], row["id"]))
            continue
        taken = _take_over(each, row, now) if asker and lifecycle.is_orphan(holder) else None
        holder = found[row["id"]] = taken or holder
        placed.append(Placed(row["id"], holder.id.hex, holder.batch_id, bool(taken)))
    joins.note(found.values(), asker)
    _announce([row for _, row in pairs], now)
    return placed


def _take_over(prepared: Prepared, row: Row, now: datetime) -> Job | None:
    """Revive a job that was cancelled with its parent. None if another caller was quicker."""
    job = _holder(replace(prepared, replace=True), [prepared.name, *prepared.aliases])
    if job is None or not lifecycle.is_orphan(job):
        return None
    joins.forget(job.id)
    job.awaited_at = now
    _replace(job, prepared, row, now)
    return job


def _announce(rows: list[Row], now: datetime) -> None:
    changes.request_admission((row["limit_key"] for row in rows if row["stage"] == "held"), now)
    wakeups.announce(only_ready=all(map(_is_ready, rows)))


def _repeats(pairs: list[Pair], now: datetime) -> dict[str, Job]:
    """Return the jobs that hold these dedupe keys, by row id, at the cost of a query a batch."""
    deduped = [(each, row) for each, row in pairs if each.dedupe_key and not each.replace]
    columns = ("key_digest", "key_scope", "dedupe_seconds", "token", "orphaned_token")
    holders = {
        (job.key_digest, job.key_scope): job
        for some in db.slices([row["key_digest"] for _, row in deduped])
        for job in db.rows(Job).filter(key_digest__in=some).only(*columns, *joins.COLUMNS)
        if not keys.lapsed(job.finished_at, job.dedupe_seconds, now)
    }
    return {
        row["id"]: job
        for each, row in deduped
        for name in (*each.aliases, each.name)
        if (job := holders.get((row["key_digest"], keys.scope(name))))
    }


@db.retried
def _insert_in_transaction(prepared: Prepared) -> Job:
    with db.write(savepoint=False):
        row = _row(prepared, now := db.now())
        if "key_scope" in row:
            job = _insert_keyed(prepared, row, now)
            joins.note([] if job.created else [job], "")
        else:
            _store([row])
            job = _instance(row)
        if job.created and job.stage == "held":
            changes.request_admission([job.limit_key], now)
        # Also after joining a job: a worker that met our lock has to come back for it.
        wakeups.announce(only_ready=_is_ready(row))
    return job


def _insert_keyed(prepared: Prepared, row: Row, now: datetime) -> Job:
    # PostgreSQL's insert would also wait for a caller who is extending the job's expiry.
    look_first = prepared.coalesce_key and db.vendor().has_own_job_statements
    names = [prepared.name, *prepared.aliases] if look_first else prepared.aliases
    while True:
        existing = _holder(prepared, names) if names else None
        if existing is None:
            # This waits for a caller who has inserted the key and not yet committed.
            if _store([row]):
                return _instance(row)
            existing = _holder(prepared, [prepared.name])
        if existing is None:
            continue  # The key was released between the two statements.
        if keys.lapsed(existing.finished_at, existing.dedupe_seconds, now):
            # If the job was replayed in the meantime, its token has moved, and it keeps its key.
            db.rows(Job).filter(pk=existing.pk, token=existing.token).update(key_scope=None)
            continue
        if prepared.replace and existing.state != "done":
            _replace(existing, prepared, row, now)
        elif prepared.coalesce_key and not _extend_expiry(existing, row.get("expires_at")):
            # A job of its own, since callers who waited for each other here could deadlock.
            row["key_scope"] = None
            _store([row])
            return _instance(row)
        return existing


def _holder(prepared: Prepared, names: Iterable[str]) -> Job | None:
    key = prepared.dedupe_key or prepared.coalesce_key or ""
    coalescing = prepared.coalesce_key is not None
    holders = db.rows(Job).filter(keys.holder(names, key, coalescing=coalescing))
    vendor = db.vendor()
    if coalescing and vendor.has_own_job_statements:
        # Claims skip a locked row, so the job cannot start before this caller commits.
        return postgres_inserts.lock_shared(holders)
    # MySQL's plain read would, under REPEATABLE READ, miss the row that the insert just met.
    if prepared.replace or coalescing or vendor.reads_miss_conflicts:
        holders = holders.select_for_update()
    return next(iter(holders), None)


def _extend_expiry(job: Job, expires_at: datetime | None) -> bool:
    """Let a coalesced job wait until `expires_at`. False if another caller is doing the same."""
    if job.expires_at is None or (expires_at and expires_at <= job.expires_at):
        return True
    own = db.rows(Job).filter(pk=job.pk, expires_at=job.expires_at)
    no_key = db.connection().features.has_select_for_no_key_update
    if not own.select_for_update(skip_locked=True, no_key=no_key).values_list("pk"):
        return False
    # A move counts the expiry anew from this option.
    options = {**lifecycle.options(job), "expires": expires_at and expires_at - job.due_at}
    job.expires_at, job.options_json = expires_at, payloads.encode(options, "options")
    own.update(expires_at=job.expires_at, options_json=job.options_json)
    return True


def _replace(job: Job, prepared: Prepared, row: Row, now: datetime) -> None:
    # Other arguments are another effect, and get another idempotency key.
    differs = not payloads.same(job.payload_json, prepared.payload_json)
    revision = lifecycle.options(job).get("revision", 0) + differs
    if differs:
        cascade.start_over(job, now)
    had_failed = job.finished
    changes.request_admission([job.limit_key], now)
    for column in (*_REPLACED, "limit_key", "dedupe_seconds"):
        setattr(job, column, row.get(column))
    job.options_json = payloads.encode({**prepared.options, "revision": revision}, "options")
    lifecycle.move(job, now, row["due_at"], "replaced")
    changes.save([job], now, also=[*_REPLACED, "checkpoints"])
    if had_failed:
        cascade.revive([job], now)
        job.refresh_from_db(fields=["awaited_at"])
    elif job.limit_key and job.awaited_at:
        changes.check_parents_for_deadlock([job.id], now)


def _row(prepared: Prepared, now: datetime, batch_id: str | None = None) -> Row:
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


def _is_ready(row: Row) -> bool:
    return row["stage"] == "ready" and not row.get("expires_at")


def _instance(row: Row) -> Job:
    stored = {**_FRESH, **row, "id": UUID(row["id"])}
    job = Job.from_db(db.alias(), _COLUMNS, [*map(stored.get, _COLUMNS)])
    job.created = True
    return job


def _store(rows: list[Row]) -> set[str]:
    """Insert the rows whose key is free, and return their ids. All have a key, or none has."""
    if not rows:
        return set()
    connection, vendor, keyed = db.connection(), db.vendor(), "key_scope" in rows[0]
    columns = sorted(set().union(*rows))
    # Not bulk_create(ignore_conflicts=True), which hides other errors on SQLite and MySQL.
    conflict = vendor.skip_taken_keys if keyed else ""
    if vendor.has_own_job_statements and len(rows) > 1:
        return postgres_inserts.insert(connection, rows, columns, _FRESH, conflict)

    adapt = connection.ops.adapt_datetimefield_value
    values = [
        [adapt(row.get(each)) if each.endswith("_at") else row.get(each) for each in columns]
        + [*_FRESH.values()]
        for row in rows
    ]
    sql = (
        f"INSERT INTO {Job._meta.db_table} ({', '.join([*columns, *_FRESH])}) "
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
