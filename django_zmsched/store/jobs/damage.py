"""Marks a job dead if its row cannot be read or written, so that it does not block other jobs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal
from uuid import UUID

from django.db.models import QuerySet

from ...common.logs import logger
from ...declare import registry
from ...models import Job
from .. import db, engines, faults, requests, wakeups
from . import endings, inserts

#: The jobs that could not even be marked dead. They are remembered so as to be logged only once.
_reported: set[Any] = set()


def set_aside(
    job: QuerySet[Job], id: UUID | str, step: str, error: Exception, again: Callable[[], object]
) -> Literal["passed", "dead", "stuck"]:
    """Handle an error that an action on one job raised, marking the job dead if it is damaged.

    `job` is a queryset that must still match the job, `step` names the action for the message "it
    could not be ...", and `again` retries the action. The error may have come from a brief fault of
    the whole table, so the job is blamed only if a trial write succeeds and the retry still fails.

    Returns "passed" if the retry worked, "dead" if the job was blamed, and otherwise "stuck".
    """
    why, job = f"it could not be {step}: {faults.summary(error)}", job.filter(pk=id)
    if faults.is_bad_row(error):
        with faults.suppress_unless_outage():
            with db.rehearsal():
                _write_mark(job, type(error).__name__, why)
            if not faults.isolate([id], lambda _: again()):
                return "passed"
            if _mark_dead(job, type(error).__name__, why):
                logger.error("Job %s is dead, because %s", id, why, extra={"job_id": str(id)})
            return "dead"
    if id not in _reported:
        if len(_reported) > 10_000:
            _reported.clear()
        _reported.add(id)
        logger.error("Job %s is stuck, and will be tried again: %s", id, why)
    return "stuck"


def _write_mark(job: QuerySet[Job], error_type: str, why: str) -> list[tuple[UUID, str, Any]]:
    """Mark the job dead. It reads only the id, name and limit key, as the rest may be damaged."""
    found = list(db.lock_available(job).values_list("pk", "name", "limit_key"))
    engines.PORTABLE.mark_damaged([id for id, *_ in found], error_type, why)
    return found


@db.transactional
def _mark_dead(job: QuerySet[Job], error_type: str, why: str) -> bool:
    found = _write_mark(job, error_type, why)
    for id, name, limit_key in found:
        requests.admission([limit_key], db.now())
        wakeups.announce()
        endings.announce([(id, name, "dead", "damaged")])
        spec = registry.project().jobs.get(name)
        if spec and spec.on_failure:
            # Ignore errors here: inserting the `on_failure` job may be the very thing that failed
            # before, and the damaged job must be marked dead regardless.
            with suppress(Exception), db.write():
                inherited = _read(id, "correlation_id"), _read(id, "metadata_json")
                inserts.insert_on_failure(spec, id, *inherited)
    return bool(found)


def _read(id: UUID, column: str) -> Any:
    with faults.suppress_unless_outage(), db.write():
        return db.rows(Job).filter(pk=id).values_list(column, flat=True).first()
    return None


def contain(candidates: QuerySet[Job], step: str, act: Callable[[QuerySet[Job]], int]) -> int:
    """Call `act` on the candidates. If that fails, mark the bad rows dead and act on the rest.

    `act` must run as one transaction, and return how many jobs it changed. This function returns
    the number of jobs that were changed or marked dead.
    """
    with faults.suppress_unless_outage():
        return act(candidates)
    return sift(candidates, step, act)


def sift(
    candidates: QuerySet[Job], step: str, act: Callable[[QuerySet[Job]], int], most: int = db.BATCH
) -> int:
    """Recover after `act` has failed on the candidates as a whole.

    It calls `act` on ever smaller groups of them, and marks dead the jobs whose rows make it fail.
    Returns the number of jobs that were changed or marked dead.
    """
    changed = 0

    def act_on(ids: Sequence[UUID]) -> None:
        nonlocal changed
        changed += act(candidates.filter(pk__in=ids))

    for id, failure in faults.isolate(list(candidates.values_list("pk", flat=True)[:most]), act_on):
        if set_aside(candidates, id, step, failure, partial(act_on, [id])) == "dead":
            changed += 1
        if not faults.is_bad_row(failure):
            raise failure
    return changed
