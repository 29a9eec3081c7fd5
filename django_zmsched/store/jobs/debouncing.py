"""Gives a call's arguments to the job that waits under its debounce key, and restarts its delay.

A job holds its debounce key until it is claimed, as it would a coalesce key. The jobs of one key
are under the ordered limit `DEBOUNCE`, so a later one waits until the earlier has finished.
"""

from dataclasses import replace
from datetime import datetime

from django.db.models.lookups import Exact

from ...declare.limits import Filing
from ...declare.prepared import Prepared
from ...models import Job
from ...models.schema import Stamp
from .. import db, memos, requests
from ..engines.sql import JOB
from ..records import Row
from . import keys, lifecycle, new_rows

_WRITTEN = (*new_rows.REPLACED, "due_at", "next_attempt_at", "expires_at", "stage", "blocked_by")


def insert_or_renew(prepared: Prepared, row: Row, now: datetime) -> Job:
    """Insert the job, or renew and return the one that waits. It needs a transaction."""
    names, key = [prepared.name, *prepared.aliases], prepared.debounce_key or ""
    # On MySQL, callers who raced for the key in its index would deadlock, so they take turns.
    has_waited = db.vendor().locks_gaps and memos.lock(keys.digest(f"{prepared.name}\n{key}"))
    # This is raw SQL, since compiling the query takes as long as all the rest of an enqueue.
    scopes = ", ".join(["%s"] * len(names))
    holder = f"SELECT * FROM {JOB} WHERE key_digest = %s AND key_scope IN ({scopes})"
    params = [keys.digest(key), *(keys.scope(name, "debounce") for name in names)]
    lock = ""
    if prepared.aliases:
        prepared = _in_earlier_line(prepared, names, keys.digest(key))
        row |= new_rows.of(prepared, now) | {"id": row["id"]}
    now = _redate(prepared, row) if has_waited else now
    while True:
        if (job := next(iter(db.rows(Job).raw(holder + lock, params)), None)) is None:
            if new_rows.store([row]):
                return new_rows.as_job(row)
        elif _renew(job, prepared, row, now, has_waited):
            return job
        # Somebody else came between, and we may have waited long for them.
        now = _redate(prepared, row)
        # Under REPEATABLE READ, MySQL shows what they did only to a locking read.
        lock = " FOR UPDATE" * db.vendor().repeats_reads(db.connection())


def _in_earlier_line(prepared: Prepared, names: list[str], digest: str) -> Prepared:
    """Give a renamed job the `DEBOUNCE` key of its unfinished earlier calls, so that it waits."""
    earlier = db.rows(Job).filter(key_digest=digest, name__in=names, finished_at=None)
    filed = earlier.exclude(debounce_key=None).values_list("limit_key", "limit_keys_json")[:1]
    ours = Filing(prepared.limit_key, prepared.limit_keys_json)
    own, line = ours.debounce, Filing(*next(iter(filed), ours)).debounce
    if not (own and line):
        return prepared
    limit_key, keys_json = (text and text.replace(own, line) for text in ours)
    return replace(prepared, limit_key=limit_key, limit_keys_json=keys_json)


def _redate(prepared: Prepared, row: Row) -> datetime:
    """Date the row from now, so that it is due after the jobs of earlier calls. Returns now."""
    row |= new_rows.of(prepared, now := db.now()) | {"id": row["id"]}
    return now


def _renew(job: Job, prepared: Prepared, row: Row, now: datetime, has_waited: bool) -> bool:
    """Returns False if the job has changed since it was read, or has to give up its key."""
    own = db.rows(Job).filter(pk=job.pk, key_scope__isnull=False)
    max_delay = prepared.options.max_delay
    max_delay = job.options.max_delay if max_delay is None else max_delay
    due_at = row["due_at"] if max_delay is None else min(row["due_at"], job.enqueued_at + max_delay)
    # A replica skips a locked job, so callers that queue for an overdue one could keep it from ever
    # starting. And release 1.1 leaves the key with a job that it claims or cancels.
    is_overdue = max(due_at, job.due_at) <= now
    is_crowded = is_overdue and (has_waited or not db.lock_available(own).values_list("pk"))
    if is_crowded or job.state != "pending" or job.attempts or job.checkpoints:
        own.update(key_scope=None)
        return False
    line, stage, filed = job.limit_key, job.stage, _filing(job)
    for column in new_rows.REPLACED:
        setattr(job, column, row.get(column))
    job.options_json = prepared.options._replace(max_delay=max_delay).encode()
    lifecycle.postpone(job, now, due_at, is_refiled=filed != _filing(job))
    # This waits for the job's lock, and holds it until we commit. So the job starts either before
    # this, and then matches nothing here, or with our arguments.
    written = {column: getattr(job, column) for column in _WRITTEN}
    # These two are compared so that the planner finds the row by its id.
    same = Exact(db.unindexed("stage"), stage), Exact(db.unindexed("limit_key"), line or "")
    if not own.filter(*same, token=job.token).update(**written, stamp=Stamp()):
        return False
    if {stage, job.stage} != {"later"} or line != job.limit_key:
        requests.admission([line, job.limit_key], now)
    return True


def _filing(job: Job) -> tuple[str | None, ...]:
    return job.limit_key, job.limit_keys_json, job.fair_key
