"""What a task's own run keeps of its state, for an app that has no result backend.

A plain success is the job's result, and a state on the way is its progress: neither costs a
statement. Whatever else Celery wants to keep is a `TaskState`.
"""

import logging
from contextlib import suppress
from typing import Any

from celery import states
from django.db import Error
from kombu.exceptions import EncodeError

from ... import payloads
from ...exceptions import InvalidPayload
from ...execution.observers import log
from . import current, messages, packing, task_states
from .adoption import Adoption
from .current import TaskRun

PENDING = {"status": states.PENDING, "result": None}
#: In a state on the way, its time. The task and its caller keep theirs in different places.
WRITTEN = "written_at"
#: The parts of a state that hold users' values, and so are in the app's `result_serializer`.
VALUES = ("result", "args", "kwargs")


def later(own: dict[str, Any], others: dict[str, Any] | None) -> dict[str, Any]:
    """Choose between a running task's state and one that somebody else has given it."""
    if others is None or WRITTEN not in others or WRITTEN not in own:
        return own
    # An abort stands, or a task that reports before it looks would never see one.
    return others if others["status"] == "ABORTED" or others[WRITTEN] >= own[WRITTEN] else own


@current.outside_event_loop
def latest(run: TaskRun) -> dict[str, Any]:
    own = run.meta or PENDING
    kept = task_states.read(run.task_id) if WRITTEN in own else None
    if kept is None or kept.job_id != run.ctx.job_id:
        return own
    return later(own, messages.loads(kept.text))


def packed(app: Any, meta: dict[str, Any]) -> dict[str, Any]:
    """Raises `EncodeError`, as a backend does."""
    if (serializer := app.conf.result_serializer) == "json":
        return meta
    values = (key for key in VALUES if meta.get(key) is not None)
    return meta | {key: packing.pack(meta[key], serializer) for key in values}


def unstorable(backend: Any, error: EncodeError) -> dict[str, Any]:
    """Return the state of a task whose result cannot be kept. On a worker it is a failure too."""
    return {"status": states.FAILURE, "result": backend.prepare_exception(error, "json")}


def keep(
    backend: Any, run: TaskRun, meta: dict[str, Any], chord: str | None, *, in_full: bool
) -> None:
    state, info = meta["status"], meta["result"]
    with suppress(EncodeError):  # What cannot be packed is no JSON either, and is dealt with below.
        meta = packed(backend.app, meta)
    run.meta = meta
    try:
        if state == states.SUCCESS and not (chord or meta["children"] or in_full):
            payloads.encode(messages.plain(meta["result"]), "the result")
            return
        if WRITTEN in meta:
            # Not a row, which nobody would see while the task is inside a transaction.
            _report(run, info, messages.plain(meta))
            return
    except (InvalidPayload, EncodeError):
        pass
    _write(backend, run, meta, chord)


def _report(run: TaskRun, info: Any, meta: dict[str, Any]) -> None:
    """Most projects name the two numbers so."""
    done, total = map(info.get, ("current", "total")) if isinstance(info, dict) else (0, None)
    counts = all(isinstance(each, int | float) and 0 <= each < 2**63 for each in (done, total))
    detail = {"state": meta["status"], "meta": meta["result"], "at": meta[WRITTEN]}
    run.ctx.progress((counts and done) or 0, total if counts else None, detail)


def _text(meta: dict[str, Any]) -> str:
    try:
        return messages.dumps(meta)
    except EncodeError:
        return messages.dumps({**PENDING, "status": meta["status"]})


def _write(backend: Any, run: TaskRun, meta: dict[str, Any], chord: str | None) -> None:
    """It never raises: without a backend, a task could return anything, and ran no query."""
    stands = False
    if meta["status"] == states.SUCCESS:
        try:
            messages.dumps(meta["result"])
        except EncodeError as error:  # The job will be done, so this has to outrank its state.
            meta = run.meta = meta | unstorable(backend, error)
            stands = True
    try:
        task_states.write(run.task_id, _text(meta), run.ctx.job_id, stands=stands, chord=chord)
    except Error as error:
        log(logging.WARNING, run.ctx, f"could not store its state: {type(error).__name__}")


def leave_as_it_is(adoption: Adoption, run: TaskRun) -> None:
    """After `Ignore` or `replace()`, the job is done and the task has not succeeded."""
    if adoption.keeps_results:
        task_states.leave(run.task_id, _text(latest(run)), run.ctx.job_id)


def for_job(adoption: Adoption, result: object) -> Any:
    """Return what the job keeps. Beside a backend it is only for people, who prefer JSON."""
    if not adoption.keeps_results:
        with suppress(EncodeError):
            return messages.plain(result)
    with suppress(EncodeError):
        return messages.plain(packed(adoption.app, {"result": result})["result"])
    return result  # If it cannot be kept, the job says so, and is done.
