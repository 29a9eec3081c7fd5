"""Enqueues jobs singly, in bulk or as a batch, and runs them at once under EAGER."""

from collections.abc import AsyncIterable, Collection, Iterable, Iterator, Mapping
from typing import Any, Unpack

from asgiref.sync import sync_to_async
from django.db.models import Q

from .. import conf, payloads
from ..common import values
from ..declare import followers, middleware, registry
from ..declare.middleware import each_outgoing
from ..declare.prepared import Options, Prepared, prepare, read_options
from ..exceptions import InvalidPayload
from ..models import Batch, Job
from ..store import batches, db
from ..store.jobs import cascade, cleanups, inserts, operations


def submit(prepared: Prepared) -> Job:
    run_if_eager(job := accept(prepared))
    return job


def accept(prepared: Prepared) -> Job:
    return inserts.insert(middleware.outgoing(prepared))


def run_if_eager(job: Job) -> bool:
    if is_eager := conf.settings().eager:
        _run_eagerly([job.name])
        job.refresh_from_db(using=db.alias())
    return is_eager


def _run_eagerly(names: Collection[str]) -> None:
    """With the EAGER setting, run due jobs now. `names` are the jobs the caller just made due."""
    if conf.settings().eager:
        from ..runtime import draining  # Imported late, since most processes run no jobs.

        draining.run_eagerly(names)


def send(
    which: Q, name: str, value: object, dedupe_key: str | None, *, on_request: bool = False
) -> bool:
    """Send an event to the unfinished jobs that match `which`, and return whether any did."""
    store = operations.send_on_request if on_request else operations.send
    _run_eagerly(names := store(which, name, value, dedupe_key))
    return bool(names)


def cancel(which: Q) -> bool:
    if not conf.settings().eager:
        return bool(operations.cancel(which))
    ids = list(db.rows(Job).filter(which).values_list("pk", flat=True))
    kept = cleanups.standing([*ids, *(child.id for child in cascade.descendants(ids))])
    if (cancelled := bool(operations.cancel(which))) and kept:
        _run_eagerly({each.job_name for each in kept})
    return cancelled


def replay(which: Q) -> bool:
    return bool(operations.replay(which))


def prepare_by_name(
    name: str, payload: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> Prepared:
    name = values.name(name, "name")
    if payload is not None and not isinstance(payload, Mapping):
        raise InvalidPayload(f"{name}: the payload must be a dict of arguments by name")
    spec = registry.project().jobs.get(name)
    arguments = payload if isinstance(payload, payloads.Noted) else dict(payload or {})
    return prepare(spec.name if spec else name, spec, arguments, read_options(options))


def enqueue(name: str, payload: Mapping[str, Any] | None = None, **options: Unpack[Options]) -> Job:
    """Enqueue a job by its name, whether or not this process has its handler."""
    return submit(prepare_by_name(name, payload, options))


def enqueue_many(jobs: Iterable[Prepared]) -> int:
    """Store prepared jobs, all or none, and return how many new jobs were created.

    Memory use does not grow with the number of jobs.
    """
    names: set[str] = set()
    created = inserts.insert_many(_noted(each_outgoing(jobs), names))
    _run_eagerly(names)
    return created


async def aenqueue_many(jobs: Iterable[Prepared] | AsyncIterable[Prepared]) -> int:
    return await sync_to_async(enqueue_many)(await _iterable(jobs))


def batch(
    jobs: Iterable[Prepared], *, then: Prepared | None = None, on_failure: Prepared | None = None
) -> Batch:
    """Enqueue `jobs` as a batch.

    When all of them have ended, `then` runs if they all succeeded, and `on_failure` runs otherwise.
    """
    names: set[str] = set()
    started = batches.start(
        _noted(each_outgoing(jobs), names),
        then=None if then is None else _callback(then, "then"),
        on_failure=None if on_failure is None else _callback(on_failure, "on_failure"),
    )
    if conf.settings().eager:
        _run_eagerly(names | {each.name for each in (then, on_failure) if each})
        started.refresh_from_db(using=db.alias())
    return started


async def abatch(
    jobs: Iterable[Prepared] | AsyncIterable[Prepared],
    *,
    then: Prepared | None = None,
    on_failure: Prepared | None = None,
) -> Batch:
    return await sync_to_async(batch)(await _iterable(jobs), then=then, on_failure=on_failure)


async def _iterable(jobs: Iterable[Prepared] | AsyncIterable[Prepared]) -> Iterable[Prepared]:
    """Read an async generator to its end. A plain one is left to the thread that stores jobs."""
    return jobs if isinstance(jobs, Iterable) else [each async for each in jobs]


def _noted(jobs: Iterator[Prepared], names: set[str]) -> Iterator[Prepared]:
    """Yield the jobs while adding their names to `names`, so that EAGER mode can run them."""
    for prepared in jobs:
        names.add(prepared.name)
        yield prepared


def _callback(prepared: Prepared, what: str) -> Prepared:
    return middleware.outgoing(followers.checked(prepared, what))
