"""Calls a step's function, and keeps how it ended."""

import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error

from ... import compat, payloads
from ...exceptions import Aborted, GiveUp, InvalidPayload, Retry, Snooze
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


def step(
    run: Workflow, call: Call, function: Callable[[], Any], throws: Listed, *, atomic: bool
) -> Any:
    if point := run.find(call):
        return run.answer(call, point)
    began = time.monotonic()
    with run.halting(call):
        run.refuse_transaction(call)
        try:
            if atomic:
                point = _step_atomically(run, call, function, began)
            else:
                point = _returned(run, call, _call_inside(run, call, function))
        except throws as error:
            point, atomic = _thrown(run, error, throws), False
        if not atomic:
            _add_step(run, call, point, began)
    return run.answer(call, point)


async def astep(run: Workflow, call: Call, function: Callable[[], Any], throws: Listed) -> Any:
    if point := run.find(call):
        return run.answer(call, point)
    began, inside = time.monotonic(), run.enter(call)
    with run.halting(call):
        try:
            is_async = inspect.iscoroutinefunction(function)
            value = function() if is_async else await sync_to_async(function)()
            point = _returned(run, call, await value if inspect.isawaitable(value) else value)
        except throws as error:
            point = _thrown(run, error, throws)
        finally:
            run.leave(inside)
        await sync_to_async(_add_step)(run, call, point, began)
    return run.answer(call, point)


def _call_inside(run: Workflow, call: Call, function: Callable[[], T]) -> T:
    inside = run.enter(call)
    try:
        return function()
    finally:
        run.leave(inside)


def _returned(run: Workflow, call: Call, value: object) -> Checkpoint:
    run.execution.accept_return()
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


def _thrown(run: Workflow, error: BaseException, throws: Listed) -> Checkpoint:
    ours = isinstance(error, _NEVER_THROWN) or error is run.unrecorded
    if ours or run.stop or not (isinstance(error, Exception) and is_listed(error, throws)):
        raise error
    run.execution.accept_return()
    return Checkpoint(None, type(error).__qualname__, message_of(error))


def _step_atomically(
    run: Workflow, call: Call, function: Callable[[], Any], began: float
) -> Checkpoint:
    with run.writing:
        with db.write():
            point = _returned(run, call, _call_inside(run, call, function))
            _record(run, call, point, began, atomic=True)
        return run.written(call, point)


def _add_step(run: Workflow, call: Call, point: Checkpoint, began: float) -> None:
    with run.writing:
        run.refuse_transaction(call)
        try:
            db.retried(_record)(run, call, point, began)
        except Error as error:
            if error is not run.unrecorded or db.connection().in_atomic_block:
                raise
            compat.discard(db.connection())  # It may only have been idle for too long.
            _record(run, call, point, began)
        run.written(call, point)


def _record(
    run: Workflow, call: Call, point: Checkpoint, began: float, *, atomic: bool = False
) -> None:
    seconds, lease = time.monotonic() - began, run.execution.lease
    run.fenced(
        lambda claim: checkpoints.add_step(claim, call, point, seconds, lease, atomic=atomic)
    )
