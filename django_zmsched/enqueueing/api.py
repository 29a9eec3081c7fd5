"""The ways in which jobs are accepted."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Unpack

from .. import payloads
from ..common import values
from ..common.logs import interrupts_main_thread, logger
from ..declare import registry
from ..declare.prepared import Options, Prepared, for_one_job, prepare, read_options
from ..exceptions import InvalidPayload
from ..models import Batch, Job
from ..store import batches, db, eager
from ..store.jobs import inserts
from . import middleware


def submit(prepared: Prepared) -> Job:
    run_if_eager(job := accept(prepared))
    return job


def accept(prepared: Prepared) -> Job:
    return inserts.insert(middleware.outgoing(prepared))


def run_if_eager(job: Job) -> bool:
    if is_on := eager.is_on():
        eager.run([job.name])
        job.refresh_from_db(using=db.alias())
    return is_on


def unattended(prepared: Prepared) -> Prepared:
    """Through the middleware, for a job that a loop enqueues. It never raises.

    There is no caller to tell, and a hook that expects a request must not cost the job.
    """
    try:
        # A savepoint, since on PostgreSQL a hook's failed query would end the loop's transaction.
        with db.write() if middleware.hooks()[0] else nullcontext():
            return middleware.outgoing(prepared)
    except BaseException as error:
        if interrupts_main_thread(error):
            raise
        logger.exception("A middleware failed on job %s, and was left out", prepared.name)
        return for_one_job(prepared)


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
    """Store prepared jobs, all or none, in flat memory. Returns how many are new."""
    names: set[str] = set()
    created = inserts.insert_many(_noted(each_outgoing(jobs), names))
    if eager.is_on():
        eager.run(names)
    return created


def batch(
    jobs: Iterable[Prepared], *, then: Prepared | None = None, on_failure: Prepared | None = None
) -> Batch:
    """Enqueue `jobs` and, when all have finished, `then` if all are done or else `on_failure`."""
    names: set[str] = set()
    started = batches.start(
        _noted(each_outgoing(jobs), names),
        then=None if then is None else _callback(then, "then"),
        on_failure=None if on_failure is None else _callback(on_failure, "on_failure"),
    )
    if eager.is_on():
        eager.run(names | {each.name for each in (then, on_failure) if each})
        started.refresh_from_db(using=db.alias())
    return started


def _outgoing(prepared: object, what: str) -> Prepared:
    if not isinstance(prepared, Prepared):
        raise values.refuse(what, "the result of a job's prepare()", prepared)
    return middleware.outgoing(prepared)


def each_outgoing(jobs: Iterable[Prepared]) -> Iterator[Prepared]:
    return (_outgoing(prepared, "each job") for prepared in jobs)


def _noted(jobs: Iterator[Prepared], names: set[str]) -> Iterator[Prepared]:
    """Collects their names as they pass, if EAGER will need them."""

    def note(prepared: Prepared) -> Prepared:
        names.add(prepared.name)
        return prepared

    return map(note, jobs) if eager.is_on() else jobs


def _callback(prepared: Prepared, what: str) -> Prepared:
    prepared = _outgoing(prepared, what)
    if key := prepared.dedupe_key or prepared.coalesce_key:
        raise values.refuse(what, "a job without a key, or another job could swallow it", key)
    return prepared
