"""Calls the function of a workflow step, and stores its result or expected error."""

import inspect
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error

from ... import compat, payloads
from ...exceptions import Aborted, Failed, GiveUp, InvalidPayload, Retry, Snooze
from ...store import db
from ...store.records import Call, Checkpoint
from ..errors import is_listed
from ..outcome import message_of
from .run import Workflow
from .tasks import inside

T = TypeVar("T")
Listed = tuple[type[BaseException], ...]

#: These exceptions tell the worker what to do with the job, so a step never stores them as its
#: outcome, even if its `throws` lists them.
_NEVER_THROWN = (Aborted, GiveUp, Retry, Snooze)


@dataclass(slots=True)
class _Left:
    """An awaitable that a step's sync function returned in a thread, for the loop to await."""

    awaitable: Awaitable[Any]

    def __del__(self) -> None:
        if inspect.iscoroutine(self.awaitable):  # Avoid a "never awaited" warning if cancelled.
            self.awaitable.close()


@dataclass(slots=True)
class StepAction:
    function: Callable[[], Any]
    throws: Listed
    atomic: bool
    kind: ClassVar[str] = "step"

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) and not self.atomic

    def answer(self, run: Workflow, call: Call) -> Any:
        """Return the step's result from its checkpoint, so that every run gets the same value."""
        point = run.find(call)
        assert point is not None
        if point.error_type is not None:
            raise run.of_call(call, Failed(point.error_type, point.error_text or ""))
        return point.result_json and payloads.decode(point.result_json)

    def carry_out(self, run: Workflow, call: Call, *, may_await: bool = False) -> _Left | None:
        began, point = time.monotonic(), None
        with run.halting(call):
            run.refuse_transaction(call)
            try:
                if self.atomic:
                    _step_atomically(run, call, self.function, began)
                else:
                    value = _call_inside(run, call, self.function)
                    if may_await and inspect.isawaitable(value):
                        return _Left(value)
                    point = _returned(run, call, value)
            except self.throws as error:
                point = _thrown(run, call, error, self.throws)
            if point:
                _add_step(run, call, point, began)
        return None

    async def acarry_out(self, run: Workflow, call: Call, *, has_siblings: bool = False) -> None:
        began, left = time.monotonic(), None
        if has_siblings or not self.is_async:
            async with run.thread:
                began = time.monotonic()
                left = await sync_to_async(self._begin)(run, call, has_siblings)
        if not (left or self.is_async):
            return
        entered, run.last_step = inside.set((run, call)), call
        try:
            point = _returned(run, call, await (left.awaitable if left else self.function()))
        except self.throws as error:
            point = _thrown(run, call, error, self.throws)
        finally:
            inside.reset(entered)
        await sync_to_async(_add_step)(run, call, point, began)

    def _begin(self, run: Workflow, call: Call, has_siblings: bool) -> _Left | None:
        """Do the part of `astep()` that needs a thread. A sync step is run and stored here too."""
        run.execution.signal.raise_if_aborted()
        if has_siblings and run.find(call) is None:
            # Store which asyncio task owns this step before it runs. Otherwise, if the job is
            # retried, another task's step of the same name could get this step's idempotency key.
            with run.noting_outages():
                run.write(call, Checkpoint(finished=False), db.now())
        return None if self.is_async else self.carry_out(run, call, may_await=True)


def _call_inside(run: Workflow, call: Call, function: Callable[[], T]) -> T:
    entered, run.last_step = inside.set((run, call)), call
    try:
        return function()
    finally:
        inside.reset(entered)


def _accept_end(run: Workflow, call: Call) -> None:
    """Raise if the step's result must not be stored.

    That is so if the job has timed out, or if an error inside this step has stopped the run.
    """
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
            run.save(call, point, atomic=True, seconds=time.monotonic() - began)
        run.note_written(call, point)


def _add_step(run: Workflow, call: Call, point: Checkpoint, began: float) -> None:
    with run.writing:
        run.refuse_transaction(call)
        try:
            db.retried(_record)(run, call, point, began)
        except Error as error:
            if error not in run.unrecorded or db.in_transaction():
                raise
            # The connection may have died while it was idle, so try once more on a new one.
            compat.discard(db.connection())
            _record(run, call, point, began)
        run.note_written(call, point)


def _record(run: Workflow, call: Call, point: Checkpoint, began: float) -> None:
    run.save(call, point, atomic=False, seconds=time.monotonic() - began)
