"""Finds the job that has an enqueue's dedupe or coalesce key, and reuses or replaces it."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from ... import payloads
from ...declare.prepared import Prepared
from ...models import Job
from .. import db, engines, requests
from ..records import Row
from . import cascade, changes, joins, keys, lifecycle, new_rows
from .new_rows import Pair

_REPLACED = ["queue", "priority", "payload_json", "metadata_json", "options_json", "correlation_id"]


def of_repeats(pairs: list[Pair], now: datetime) -> dict[str, Job]:
    """Return the jobs that already hold these dedupe keys, by the id of the new row."""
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


def insert_or_join(prepared: Prepared, row: Row, now: datetime) -> Job:
    """Return the new job, or the existing one with the same key. Its `created` tells which."""
    look_first = prepared.coalesce_key and engines.current().looks_before_coalescing
    names = [prepared.name, *prepared.aliases] if look_first else prepared.aliases
    while True:
        existing = _holder(prepared, names) if names else None
        if existing is None:
            # The insert blocks if another caller has inserted the same key and not yet committed.
            if new_rows.store([row]):
                return new_rows.as_job(row)
            existing = _holder(prepared, [prepared.name])
        if existing is None:
            continue  # The other job gave up the key just after our insert, so try again.
        if keys.lapsed(existing.finished_at, existing.dedupe_seconds, now):
            # Free the expired key. Matching `token` spares a job that was replayed meanwhile.
            db.rows(Job).filter(pk=existing.pk, token=existing.token).update(key_scope=None)
            continue
        if prepared.replace and existing.state != "done":
            _replace(existing, prepared, row, now)
        elif prepared.coalesce_key and not _extend_expiry(existing, row.get("expires_at")):
            # Another caller is updating that job, and waiting could deadlock. Make a separate job.
            row["key_scope"] = None
            new_rows.store([row])
            return new_rows.as_job(row)
        return existing


def take_over(prepared: Prepared, row: Row, now: datetime) -> Job | None:
    """Revive a job that was cancelled with its parent. None if another caller was quicker."""
    job = _holder(replace(prepared, replace=True), [prepared.name, *prepared.aliases])
    if job is None or not lifecycle.is_orphan(job):
        return None
    joins.forget(job.id)
    job.awaited_at = now
    _replace(job, prepared, row, now)
    return job


def _holder(prepared: Prepared, names: Iterable[str]) -> Job | None:
    key = prepared.dedupe_key or prepared.coalesce_key or ""
    coalescing = prepared.coalesce_key is not None
    holders = db.rows(Job).filter(keys.holder(names, key, coalescing=coalescing))
    if coalescing:
        return engines.current().lock_coalescing(holders)
    # Under REPEATABLE READ, MySQL sees the row that blocked our insert only with a locking read.
    if prepared.replace or db.vendor().reads_miss_conflicts:
        holders = holders.select_for_update()
    return next(iter(holders), None)


def _extend_expiry(job: Job, expires_at: datetime | None) -> bool:
    """Put off the job's expiry to `expires_at`. False if another caller is changing the job."""
    if job.expires_at is None or (expires_at and expires_at <= job.expires_at):
        return True
    own = db.rows(Job).filter(pk=job.pk, expires_at=job.expires_at)
    no_key = db.connection().features.has_select_for_no_key_update
    if not own.select_for_update(skip_locked=True, no_key=no_key).values_list("pk"):
        return False
    # Update the `expires` option too, since moving the job recomputes the expiry from it.
    options = job.options._replace(expires=expires_at - job.due_at if expires_at else None)
    job.expires_at, job.options_json = expires_at, options.encode()
    own.update(expires_at=job.expires_at, options_json=job.options_json)
    return True


def _replace(job: Job, prepared: Prepared, row: Row, now: datetime) -> None:
    # New arguments mean new work, so raise the revision, which changes the idempotency key.
    differs = not payloads.same(job.payload_json, prepared.payload_json)
    revision = job.options.revision + differs
    if differs:
        cascade.start_over(job, now)
    had_failed = job.finished
    requests.admission([job.limit_key], now)
    for column in (*_REPLACED, "limit_key", "dedupe_seconds"):
        setattr(job, column, row.get(column))
    job.options_json = prepared.options._replace(revision=revision).encode()
    lifecycle.move(job, now, row["due_at"], "replaced")
    changes.save([job], now, also=[*_REPLACED, "checkpoints"])
    if had_failed:
        cascade.revive([job], now)
        job.refresh_from_db(fields=["awaited_at"])
    elif job.limit_key and job.awaited_at:
        requests.deadlock_check_of_parents([job.id], now)
