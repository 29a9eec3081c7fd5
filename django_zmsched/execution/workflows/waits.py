"""The `ctx` methods that may suspend a job: sleeping, and waiting for an event or child jobs."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from ... import payloads
from ...declare import followers, middleware, registry
from ...declare.prepared import Prepared
from ...declare.results import is_typed, why_missing
from ...exceptions import Failed, GiveUp, InvalidPayload
from ...models import Job
from ...store import db
from ...store.jobs import cleanups
from ...store.records import Call, Checkpoint, Claim
from ...store.workflows import children, inbox
from .gathering import Gathered
from .run import Workflow

#: The time at which a wait ended, and the id of the event that ended it (0 if no event did). When
#: several waits race, the one with the lowest such pair wins.
Over = tuple[datetime, int]


@contextmanager
def at_the_database(run: Workflow, call: Call) -> Iterator[datetime]:
    with run.writing, run.halting(call), run.noting_outages():
        run.refuse_transaction(call)
        yield db.now()


class WaitAction(ABC):
    kind: str
    #: The names of the events that end the wait.
    events: Sequence[str] = ()

    def carry_out(self, run: Workflow, call: Call) -> None:
        """Finish the wait if it is over, or else raise `Waiting` to suspend the job."""
        with at_the_database(run, call) as now:
            self.finish_if_over(run, call, now)
            if run.find(call) is None:
                self.begin(run, call, now)
            if not run.has_finished(call):
                run.unwind([(call, self.events)])

    def begin(self, run: Workflow, call: Call, now: datetime) -> None:
        run.write(call, Checkpoint(until=self._until(run, call, now), finished=False), now)

    def _until(self, run: Workflow, call: Call, now: datetime) -> datetime | None:
        """Return when the wait ends. That time is fixed when a run first reaches the wait."""
        point = run.find(call)
        return point.until if point else self._first_until(now)

    def _first_until(self, now: datetime) -> datetime | None:
        return None

    def over(self, run: Workflow, call: Call, now: datetime) -> Over | None:
        until = self._until(run, call, now)
        return (until, 0) if until and until <= now else None

    @abstractmethod
    def finish_if_over(self, run: Workflow, call: Call, now: datetime) -> None: ...

    @abstractmethod
    def answer(self, run: Workflow, call: Call) -> Any:
        """Return the finished wait's result to the handler, or raise its stored failure."""


@dataclass
class Sleep(WaitAction):
    end: datetime | timedelta
    kind = "sleep"

    def _first_until(self, now: datetime) -> datetime:
        return now + self.end if isinstance(self.end, timedelta) else self.end

    def finish_if_over(self, run: Workflow, call: Call, now: datetime) -> None:
        if over := self.over(run, call, now):
            run.write(call, Checkpoint(until=over[0]), now)

    def answer(self, run: Workflow, call: Call) -> None:
        return None


@dataclass
class OnCancel(WaitAction):
    """Keeps a job to clean up with, or withdraws one. It is over as soon as it has begun."""

    job: Prepared | None
    kind = cleanups.KIND

    def begin(self, run: Workflow, call: Call, now: datetime) -> None:
        kept = followers.encode(middleware.outgoing(self.job)) if self.job else None
        run.write(call, Checkpoint(kept and payloads.escaped(kept)), now)

    def finish_if_over(self, run: Workflow, call: Call, now: datetime) -> None:
        """Do nothing, since `begin` finishes it."""

    def answer(self, run: Workflow, call: Call) -> None:
        return None


class Receive(WaitAction):
    """A wait for an event. It returns the event's value, or (name, value) for `receive_any`."""

    def __init__(self, kind: str, events: Sequence[str], timeout: timedelta | None) -> None:
        self.kind, self.events, self._timeout = kind, events, timeout

    def _first_until(self, now: datetime) -> datetime | None:
        return None if self._timeout is None else now + self._timeout

    def over(self, run: Workflow, call: Call, now: datetime) -> Over | None:
        if event := inbox.first(run.execution.claim.id, self.events):
            return event.sent_at or now, event.pk
        return super().over(run, call, now)

    def finish_if_over(self, run: Workflow, call: Call, now: datetime) -> None:
        until = self._until(run, call, now)
        if event := inbox.first(run.execution.claim.id, self.events):
            text = run.decrypted(call, event.value_json)
            if self.kind == "any":
                text = f"[{json.dumps(event.name)},{text}]"
            point = Checkpoint(text, until=until)
            run.write(call, point, now, lambda _: inbox.mark_received(event))
        elif until and until <= now:
            why = f"no event {' or '.join(map(repr, self.events))} came in time"
            run.write(call, Checkpoint(None, "TimeoutError", why, until), now)

    def answer(self, run: Workflow, call: Call) -> Any:
        point = run.find(call)
        assert point is not None
        if point.error_type is not None:
            raise run.of_call(call, TimeoutError(point.error_text))
        value = payloads.decode(point.result_json or "null")
        return tuple(value) if self.kind == "any" else value


class Children(WaitAction):
    """A wait for child jobs. `ctx.gather()` gets a list of results, and `ctx.call()` just one."""

    def __init__(self, kind: str, jobs: Iterable[Prepared], return_exceptions: bool) -> None:
        self.kind, self._jobs, self._return_exceptions = kind, jobs, return_exceptions

    def begin(self, run: Workflow, call: Call, now: datetime) -> None:
        """Enqueue the child jobs. If there are none, the wait is stored as already finished."""
        claim = run.execution.claim
        room = children.MOST - children.of(claim.id).count()
        with closing(Gathered(call.name)) as jobs:
            for job in middleware.each_outgoing(self._jobs):
                if jobs.count >= room:
                    raise GiveUp(f"a job has at most {children.MOST:,} children")
                if run.is_ordered and (what := _common_order(claim, job)):
                    raise GiveUp(f"{call.name}: {what} would keep a child behind its parent")
                jobs.add(job)
            point = Checkpoint(finished=not jobs.count)
            run.write(call, point, now, lambda claim: children.start(claim, call, jobs, now))
        run.endings = None

    def over(self, run: Workflow, call: Call, now: datetime) -> Over | None:
        endings = run.endings_of(call)
        if any(each.state == "awaited" for each in endings):
            return None
        return children.last_end([each.child_id for each in endings]) or now, 0

    def finish_if_over(self, run: Workflow, call: Call, now: datetime) -> None:
        if run.find(call) is None:
            return
        failed = [each for each in run.endings_of(call) if each.state != "done"]

        def unless_revived(claim: Claim) -> Checkpoint:
            revived = failed and children.await_again(claim.id, call, failed, now)
            return Checkpoint(finished=not revived)

        if not any(each.state == "awaited" for each in failed):
            run.write(call, Checkpoint(), now, unless_revived)

    def answer(self, run: Workflow, call: Call) -> Any:
        with run.halting(call), run.noting_outages():
            endings = run.endings_of(call)
            failed = [each for each in endings if _has_failed(each)]
            failed = failed if self._return_exceptions else failed[:1]
            rows = db.rows(Job).in_bulk([each.child_id for each in failed])
            typed = [each.child_id for each in endings if is_typed(each.value_json)]
            names = db.rows(Job).only("name").in_bulk(typed)
        errors = {
            each: run.of_call(call, _failure(each, rows.get(each.child_id))) for each in failed
        }
        if errors and not self._return_exceptions:
            raise errors[failed[0]]
        answers = [errors.get(each) or _result(each, names.get(each.child_id)) for each in endings]
        return answers[0] if self.kind == "call" else answers


def _common_order(parent: Claim, child: Prepared) -> str | None:
    """Name what would make the child wait until its parent has finished, if anything."""
    has_same_key = child.debounce_key and child.debounce_key == parent.debounce_key
    if has_same_key and child.name == parent.name:
        return "its debounce key"
    return "an ordered limit" if child.limit_key == parent.limit_key else None


def _has_failed(ending: children.Ending) -> bool:
    return ending.state != "done" or why_missing(ending.value_json) is not None


def _result(ending: children.Ending, child: Job | None) -> Any:
    return registry.read_result(child.name if child else "", ending.value_json)


def _failure(ending: children.Ending, job: Job | None) -> Failed:
    if why := why_missing(ending.value_json):
        return Failed(InvalidPayload.__name__, why, job)
    if ending.error_type:
        return Failed(ending.error_type, ending.error_text or "", job)
    return Failed(ending.state, f"the child is {ending.state}", job)
