"""Inserts new jobs, in the caller's transaction."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, groupby, islice
from typing import NamedTuple, TypeVar
from uuid import UUID

from ... import encryption, payloads
from ...common.logs import interrupts_main_thread, logger
from ...common.spool import SortedSpool
from ...declare import middleware
from ...declare.jobspec import JobSpec
from ...declare.prepared import Prepared, for_one_job, prepare_on_failure
from ...models import Job
from .. import db, engines, requests, wakeups
from ..records import Row
from . import holders, joins, lifecycle, new_rows
from .new_rows import Pair

T = TypeVar("T")

CHUNK = 2000


class Placed(NamedTuple):
    """The job that an enqueue created, or the existing one with its dedupe or coalesce key."""

    #: `offered` is the hex id that the enqueue generated in case it would create a job. `id` is the
    #: same if it did create one, and otherwise is the id of the existing job.
    offered: str
    id: str
    #: The batch that the job was made for, if any.
    batch_id: UUID | None = None
    #: Whether the job had been cancelled with its parent, and this caller has revived it.
    taken_over: bool = False

    @property
    def created(self) -> bool:
        return self.id == self.offered


def insert(prepared: Prepared) -> Job:
    if prepared.key or prepared.limit_key:
        return _insert_in_transaction(prepared)
    row = _insert_alone(prepared)
    wakeups.announce(only_ready=new_rows.is_ready(row))
    return new_rows.as_job(row)


@db.retried
def _insert_alone(prepared: Prepared) -> Row:
    if prepared.due_at or prepared.delay or prepared.options.expires:
        new_rows.store([row := new_rows.of(prepared, db.now())])
        return row
    return engines.current().insert_due_now(new_rows.of(prepared, datetime.now(UTC)))


def unattended(prepared: Prepared) -> Prepared:
    """Run the enqueue middleware on a job that the scheduler itself enqueues.

    If a hook raises, for example because it expects a request, the error is logged and the job is
    returned without the middleware's changes. No caller could handle the error, and the job must
    not be lost.
    """
    try:
        # Hooks get a savepoint, since on PostgreSQL a failed query would end the transaction.
        with db.write() if middleware.hooks()[0] else nullcontext():
            return middleware.outgoing(prepared)
    except BaseException as error:
        if interrupts_main_thread(error):
            raise
        logger.exception("A middleware failed on job %s, and was left out", prepared.name)
        return for_one_job(prepared)


def insert_on_failure(
    spec: JobSpec, failed: UUID, correlation_id: str | None, metadata_json: str | None
) -> None:
    """Enqueue a failed job's `on_failure` job, with the same correlation id and metadata."""
    assert spec.on_failure
    prepared = unattended(prepare_on_failure(spec.on_failure, failed, correlation_id))
    # With no key at all it is stored plain, since it then holds nothing that was encrypted.
    is_secret = prepared.encrypted or spec.encrypted or encryption.is_encrypted(metadata_json)
    prepared.encrypted = is_secret and bool(encryption.fingerprints())
    try:
        prepared.metadata |= payloads.decode(encryption.decrypt(metadata_json or "{}"))
    except encryption.MissingKey:
        # The metadata may name a tenant, so keep it for a replica that can read it.
        new_rows.store_follower(prepared, metadata_json or "", db.now())
        return
    except (ValueError, TypeError):
        pass
    insert(prepared)


def insert_many(
    jobs: Iterable[Prepared],
    batch_id: str | None = None,
    on_found: Callable[[list[Placed]], object] = lambda found: None,
) -> int:
    """Store the jobs in one transaction, and return how many of them are new.

    `on_found` is called with the jobs that already existed under their dedupe or coalesce keys. The
    transaction is never retried, since `jobs` may be a generator, which can be read only once.
    """
    created, chunks = 0, _chunks(jobs, _size)
    # Building jobs runs the caller's generator, which may be slow. Build the first chunk before the
    # transaction begins, so that SQLite's write lock is not held meanwhile.
    first = list(islice(chunks, 1))
    with db.write(), closing(SortedSpool[Pair]()) as keyed:
        for chunk in chain(first, chunks):
            now = db.now()
            rows = [new_rows.of(each, now, batch_id) for each in chunk]
            created += len(new_rows.store(plain := [row for row in rows if "key_scope" not in row]))
            new_rows.announce(plain, now)
            # Jobs with a dedupe or coalesce key are inserted last, sorted by that key. Two callers
            # that inserted the same keys in different orders could deadlock.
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
    """Store some jobs, and return the ids of the new ones in order. It needs a transaction."""
    now = db.now()
    placed = _insert_pairs([(each, new_rows.of(each, now)) for each in chunk], now)
    return [each.id for each in placed if each.created]


def insert_awaited(jobs: Iterable[Prepared], parent: str, now: datetime) -> Iterator[list[Placed]]:
    """Store a workflow's children, a chunk at a time. Needs a transaction."""
    for chunk in _chunks(jobs, _size):
        pairs: list[Pair] = [(each, new_rows.of(each, now) | {"awaited_at": now}) for each in chunk]
        yield _insert_pairs(pairs, now, parent)


def _insert_pairs(pairs: list[Pair], now: datetime, asker: str = "") -> list[Placed]:
    """Insert each job, or find the existing one that has its dedupe or coalesce key.

    `asker` is the hex id of the workflow or batch that waits for these jobs, if there is one.
    """
    keyed = sorted((pair for pair in pairs if "key_scope" in pair[1]), key=_key_order)
    found = holders.of_repeats(keyed, now)
    new = [(each, row) for each, row in keyed if row["id"] not in found]
    new_rows.store([row for _, row in pairs if "key_scope" not in row])
    created = new_rows.store([*_to_try_together(new)])
    for each, row in new:
        if row["id"] not in created and not (job := holders.insert_or_join(each, row, now)).created:
            found[row["id"]] = job
    placed = []
    for each, row in pairs:
        if (holder := found.get(row["id"])) is None:
            placed.append(Placed(row["id"], row["id"]))
            continue
        taken = holders.take_over(each, row, now) if asker and lifecycle.is_orphan(holder) else None
        holder = found[row["id"]] = taken or holder
        placed.append(Placed(row["id"], holder.id.hex, holder.batch_id, bool(taken)))
    joins.note(found.values(), asker)
    new_rows.announce([row for _, row in pairs], now)
    return placed


def _to_try_together(keyed: list[Pair]) -> Iterator[Row]:
    """Yield the rows that one statement may try to insert. They are sorted by their keys."""
    for _, same in groupby(keyed, _key_order):
        for n, (each, row) in enumerate(same):
            # Were a later debounced call the one to be inserted, an earlier would then replace it.
            if not (each.replace or (each.debounce_key and (n or each.aliases))):
                yield row


@db.retried
def _insert_in_transaction(prepared: Prepared) -> Job:
    with db.write(savepoint=False):
        row = new_rows.of(prepared, now := db.now())
        if "key_scope" in row:
            job = holders.insert_or_join(prepared, row, now)
            joins.note([] if job.created else [job], "")
        else:
            new_rows.store([row])
            job = new_rows.as_job(row)
        if job.created and job.stage == "held":
            requests.admission([job.limit_key], now)
        # Wake workers even for an existing job: one may have skipped it while we had it locked.
        wakeups.announce(only_ready=new_rows.is_ready(row))
    return job
