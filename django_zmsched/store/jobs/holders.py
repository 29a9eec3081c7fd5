"""Finds the job that has an enqueue's dedupe or coalesce key, and reuses or replaces it."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from ... import encryption, payloads
from ...declare.prepared import Prepared
from ...exceptions import InvalidPayload
from ...models import Job
from ...models.schema import Stamp
from .. import db, engines, requests
from ..records import Row
from . import cascade, changes, cleanups, debouncing, joins, keys, lifecycle, new_rows
from .new_rows import Pair


def of_repeats(pairs: list[Pair], now: datetime) -> dict[str, Job]:
    """Find the existing jobs that have the same dedupe keys as these new rows.

    Returns a mapping from the id of each such new row to the existing job.
    """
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
    """Insert the job and return it, or return the existing job that has the same key.

    The returned job's `created` attribute is True if it is new.
    """
    if prepared.debounce_key:
        return debouncing.insert_or_renew(prepared, row, now)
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
            # The job that blocked our insert has since given up the key, so try again.
            continue
        if keys.lapsed(existing.finished_at, existing.dedupe_seconds, now):
            # The finished job's dedupe period is over, so take the key from it. If the job has been
            # replayed since we read it, its `token` differs and it keeps the key.
            db.rows(Job).filter(pk=existing.pk, token=existing.token).update(key_scope=None)
            continue
        if prepared.replace and existing.state != "done":
            _replace(existing, prepared, row, now)
        elif prepared.coalesce_key and not _extend_expiry(existing, row.get("expires_at")):
            # The existing job's expiry cannot be extended, because another caller is updating it.
            # Waiting for that caller could deadlock, so make a separate job instead.
            row["key_scope"] = None
            new_rows.store([row])
            return new_rows.as_job(row)
        return existing


def take_over(prepared: Prepared, row: Row, now: datetime) -> Job | None:
    """Reuse for this enqueue a job with the same key that was cancelled along with its parent.

    Returns the job, now pending again, or None if another caller has revived it first.
    """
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
    holders = db.rows(Job).filter(keys.holder(names, key, "coalesce" if coalescing else "dedupe"))
    if coalescing:
        return engines.current().lock_coalescing(holders)
    # Under REPEATABLE READ, MySQL sees the row that blocked our insert only with a locking read.
    if prepared.replace or db.vendor().reads_miss_conflicts:
        holders = holders.select_for_update()
    return next(iter(holders), None)


def _extend_expiry(job: Job, expires_at: datetime | None) -> bool:
    """Extend the job's expiry to `expires_at`, unless it is already that late. None means never.

    Returns False if that cannot be done because another caller is changing the job.
    """
    if job.expires_at is None or (expires_at and expires_at <= job.expires_at):
        return True
    own = db.rows(Job).filter(pk=job.pk, expires_at=job.expires_at)
    no_key = db.connection().features.has_select_for_no_key_update
    if not own.select_for_update(skip_locked=True, no_key=no_key).values_list("pk"):
        return False
    # Update the `expires` option too, since moving the job recomputes the expiry from it.
    options = job.options._replace(expires=expires_at - job.due_at if expires_at else None)
    job.expires_at, job.options_json = expires_at, options.encode()
    own.update(expires_at=job.expires_at, options_json=job.options_json, stamp=Stamp())
    return True


def _has_arguments(job: Job, prepared: Prepared) -> bool:
    try:
        return payloads.same(encryption.decrypt(job.payload_json), prepared.payload_json)
    except encryption.Unreadable as error:
        # A wrong guess would repeat a workflow's steps, so the caller has to give the job up first.
        is_given_up = job.state == "cancelled" and not lifecycle.is_orphan(job)
        if isinstance(error, encryption.MissingKey) and not is_given_up:
            raise InvalidPayload(
                f"job {job} cannot be replaced until it is cancelled: {error}"
            ) from None
        return False


def _replace(job: Job, prepared: Prepared, row: Row, now: datetime) -> None:
    is_undone = job.state == "cancelled" and job.checkpoints and cleanups.were_enqueued([job.id])
    if is_undone or not _has_arguments(job, prepared):
        cascade.start_over(job, now)
    had_failed, was = job.finished, job.options
    requests.admission([job.limit_key], now)
    for column in new_rows.REPLACED:
        setattr(job, column, row.get(column))
    options = prepared.options._replace(revision=was.revision, after_cleanups=was.after_cleanups)
    job.options_json = options.encode()
    lifecycle.move(job, now, row["due_at"], "replaced")
    changes.save([job], now, also=[*new_rows.REPLACED, "checkpoints"])
    if had_failed:
        cascade.revive([job], now)
        job.refresh_from_db(fields=["awaited_at"])
    elif job.limit_key and job.awaited_at:
        requests.deadlock_check_of_parents([job.id], now)
