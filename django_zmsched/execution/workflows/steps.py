"""Calls a step's function, and keeps how it ended."""

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error

from ... import compat, payloads
from ...exceptions import Aborted, Failed, GiveUp, InvalidPayload, Retry, Snooze
from ...store import db
from ...store.records import Call, Checkpoint
from ...store.workflows import checkpoints
from ..errors import is_listed
from ..outcome import message_of
from .run import Workflow

T = TypeVar("T")
Listed = tuple[type[BaseException], ...]

#: These steer the job, so no `throws` makes one a step's outcome.
_NEVER_THROWN = (Aborted, GiveUp, Retry, Snooze)


@dataclass(slots=True)
class Step:
    function: Callable[[], Any]
    throws: Listed
    atomic: bool
    kind: ClassVar[str] = "step"

    def answer(self, run: Workflow, call: Call) -> Any:
        """Read from the stored text, so that the first run gets what a later one will."""
        point = run.find(call)
        assert point is not None
        if point.error_type is not None:
            raise run.of_call(call, Failed(point.error_type, point.error_text or ""))
        return point.result_json and payloads.decode(point.result_json)

    def carry_out(self, run: Workflow, call: Call) -> None:
        began, point = time.monotonic(), None
        with run.halting(call):
            run.refuse_transaction(call)
            try:
                if self.atomic:
                    _step_atomically(run, call, self.function, began)
                else:
                    point = _returned(run, call, _call_inside(run, call, self.function))
            except self.throws as error:
                point = _thrown(run, call, error, self.throws)
            if point:
                _add_step(run, call, point, began)

    async def acarry_out(self, run: Workflow, call: Call) -> None:
        if self.atomic:
            return await sync_to_async(self.carry_out)(run, call)
        began, inside = time.monotonic(), run.enter(call)
        try:
            is_async = inspect.iscoroutinefunction(self.function)
            value = self.function() if is_async else await sync_to_async(self.function)()
            point = _returned(run, call, await value if inspect.isawaitable(value) else value)
        except self.throws as error:
            point = _thrown(run, call, error, self.throws)
        finally:
            run.leave(inside)
        return await sync_to_async(_add_step)(run, call, point, began)

    def begin(self, run: Workflow, call: Call) -> None:
        """Record whose call it is, so that after a failure no sibling gets its idempotency key."""
        with run.noting_outages():
            run.write(call, Checkpoint(finished=False), db.now())


def _call_inside(run: Workflow, call: Call, function: Callable[[], T]) -> T:
    inside = run.enter(call)
    try:
        return function()
    finally:
        run.leave(inside)


def _accept_end(run: Workflow, call: Call) -> None:
    """A step that has ended is kept, also if a sibling has stopped the run meanwhile."""
    run.execution.raise_if_timed_out()
    if run.has_stopped_in(call):
        run.raise_if_stopped()


def _returned(run: Workflow, call: Call, value: object) -> Checkpoint:
    _accept_end(run, call)
    if value is None:
        return Checkpoint()
    if inspect.iscoroutine(value):
        value.close()
        why = f"the step {call.name!r} made a coroutine; use astep(), without atomic=True"
        run.halt(call, TypeError(why))
    try:
        return Checkpoint(payloads.escaped(payloads.encode(value, "its result")))
    except InvalidPayload as error:
        raise GiveUp(f"the step {call.name!r} cannot be stored: {error}") from None


def _thrown(run: Workflow, call: Call, error: BaseException, throws: Listed) -> Checkpoint:
    ours = isinstance(error, _NEVER_THROWN) or error in run.unrecorded or run.has_stopped_in(call)
    if ours or not (isinstance(error, Exception) and is_listed(error, throws)):
        raise error
    _accept_end(run, call)
    return Checkpoint(None, type(error).__qualname__, message_of(error))


def _step_atomically(run: Workflow, call: Call, function: Callable[[], Any], began: float) -> None:
    with run.writing:
        with db.write():
            point = _returned(run, call, _call_inside(run, call, function))
            _record(run, call, point, began, atomic=True)
        run.note_written(call, point)


def _add_step(run: Workflow, call: Call, point: Checkpoint, began: float) -> None:
    with run.writing:
        run.refuse_transaction(call)
        try:
            db.retried(_record)(run, call, point, began)
        except Error as error:
            if error not in run.unrecorded or db.connection().in_atomic_block:
                raise
            compat.discard(db.connection())  # It may only have been idle for too long.
            _record(run, call, point, began)
        run.note_written(call, point)


def _record(
    run: Workflow, call: Call, point: Checkpoint, began: float, *, atomic: bool = False
) -> None:
    seconds, lease = time.monotonic() - began, run.execution.lease
    how = {"atomic": atomic, "is_new": run.find(call) is None}
    run.fenced(lambda claim: checkpoints.save_step(claim, call, point, seconds, lease, **how))
