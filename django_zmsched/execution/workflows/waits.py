"""The calls that may unwind the handler: for a time, an event or children."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from ... import payloads
from ...declare.prepared import Prepared
from ...enqueueing import api
from ...exceptions import Failed, GiveUp
from ...models import Job
from ...store import db
from ...store.records import Call, Checkpoint
from ...store.workflows import children, inbox
from .run import Workflow


@contextmanager
def _at_the_database(run: Workflow, call: Call) -> Iterator[datetime]:
    with run.halting(call):
        run.refuse_transaction(call)
        with run.noting_outages():
            now = db.now()
        yield now


def sleep(run: Workflow, call: Call, end: datetime | timedelta) -> None:
    if (point := run.find(call)) and point.finished:
        return
    with _at_the_database(run, call) as now:
        until = point.until if point else now + end if isinstance(end, timedelta) else end
        if until and until <= now:
            run.write(call, Checkpoint(until=until), now)
            return
        if not point:
            run.write(call, Checkpoint(until=until, finished=False), now)
        run.unwind(call, until)


def receive(run: Workflow, call: Call, timeout: timedelta | None) -> Any:
    if (point := run.find(call)) and point.finished:
        return run.answer(call, point)
    with run.writing, _at_the_database(run, call) as now:
        until = point.until if point else None if timeout is None else now + timeout
        if event := inbox.first(run.execution.claim.id, call.name):
            point = Checkpoint(event.value_json, until=until)
            run.write(call, point, now, lambda _: inbox.mark_received(event))
        elif until and until <= now:
            why = f"no event {call.name!r} came in time"
            point = run.write(call, Checkpoint(None, "TimeoutError", why, until), now)
        else:
            if not point:
                run.write(call, Checkpoint(until=until, finished=False), now)
            run.unwind(call, until)
    return run.answer(call, point)


def gather(
    run: Workflow, call: Call, jobs: Iterable[Prepared], *, return_exceptions: bool
) -> list[Any]:
    if not (point := run.find(call)):
        _start_children(run, call, jobs)
        return []
    with run.halting(call), run.noting_outages():
        if run.endings is None:
            run.endings = children.endings(run.execution.claim)
        endings = run.endings.get(call[:2], [])
        if not point.finished:
            with _at_the_database(run, call) as now:
                if any(each.state == "awaited" for each in endings):
                    run.unwind(call, None)
                run.write(call, Checkpoint(), now)
        failed = [each for each in endings if each.state != "done"]
        wanted = failed if return_exceptions else failed[:1]
        rows = db.rows(Job).in_bulk([each.child_id for each in wanted])
    errors = {each: run.of_call(call, _failure(each, rows.get(each.child_id))) for each in wanted}
    if errors and not return_exceptions:
        raise errors[failed[0]]
    return [
        errors.get(each) or (each.value_json and payloads.decode(each.value_json))
        for each in endings
    ]


def _start_children(run: Workflow, call: Call, given: Iterable[Prepared]) -> None:
    """It returns only if there are none."""
    with run.halting(call):
        jobs = list(islice(api.each_outgoing(given), children.MOST + 1))
    with _at_the_database(run, call) as now:
        claim, limit = run.execution.claim, run.execution.spec.limit
        if len(jobs) + children.of(claim.id).count() > children.MOST:
            raise GiveUp(f"a job has at most {children.MOST:,} children")
        if limit and limit.ordered and any(job.limit_key == claim.limit_key for job in jobs):
            raise GiveUp(f"{call.name}: an ordered limit would keep a child behind its parent")
        point = Checkpoint(finished=not jobs)
        run.write(call, point, now, lambda claim: children.start(claim, call, jobs, now))
        if jobs:
            run.unwind(call, None)


def _failure(ending: children.Ending, job: Job | None) -> Failed:
    if ending.error_type:
        return Failed(ending.error_type, ending.error_text or "", job)
    return Failed(ending.state, f"the child is {ending.state}", job)
