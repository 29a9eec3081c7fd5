"""Stores the states that a running task reports, for an app that has no result backend.

A plain success is stored as the job's result, and an interim state such as STARTED as its progress,
so neither costs an extra query. Every other state is written to the `TaskState` table.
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
#: The key under which an interim state, such as STARTED, holds the time at which it was written. Of
#: two such states, the newer one wins.
WRITTEN = "written_at"
#: The keys of a task's state that hold user values, which the app's `result_serializer` encodes.
VALUES = ("result", "args", "kwargs")


def later(own: dict[str, Any], others: dict[str, Any] | None) -> dict[str, Any]:
    """Return the newer of two states of a task.

    `own` is the state that the task itself reported, and `others` is one that other code stored.
    """
    if others is None or WRITTEN not in others or WRITTEN not in own:
        return own
    # ABORTED always wins, or a task could overwrite it with progress before `is_aborted()` saw it.
    return others if others["status"] == "ABORTED" or others[WRITTEN] >= own[WRITTEN] else own


@current.outside_event_loop
def latest(run: TaskRun) -> dict[str, Any]:
    own = run.meta or PENDING
    kept = task_states.read(run.task_id) if WRITTEN in own else None
    if kept is None or kept.job_id != run.ctx.job_id:
        return own
    return later(own, messages.loads(kept.plain_text))


def packed(app: Any, meta: dict[str, Any]) -> dict[str, Any]:
    """Encode a state's values with `result_serializer`. Like a backend, it raises `EncodeError`."""
    if (serializer := app.conf.result_serializer) == "json":
        return meta
    values = (key for key in VALUES if meta.get(key) is not None)
    return meta | {key: packing.pack(meta[key], serializer) for key in values}


def unstorable(backend: Any, error: EncodeError) -> dict[str, Any]:
    """Return a FAILURE state for a task whose result cannot be encoded, as Celery would."""
    return {"status": states.FAILURE, "result": backend.prepare_exception(error, "json")}


def keep(
    backend: Any, run: TaskRun, meta: dict[str, Any], chord: str | None, *, in_full: bool
) -> None:
    state, info = meta["status"], meta["result"]
    with suppress(EncodeError):  # If this fails, so does the JSON encoding below.
        meta = packed(backend.app, meta)
    run.meta = meta
    try:
        if state == states.SUCCESS and not (chord or meta["children"] or in_full):
            payloads.encode(messages.plain(meta["result"]), "the result")
            return
        if WRITTEN in meta:
            # Store an interim state as the job's progress. A `TaskState` row written inside the
            # task's transaction would be invisible to others until the commit.
            _report(run, info, messages.plain(meta))
            return
    except (InvalidPayload, EncodeError):
        pass
    _write(backend, run, meta, chord)


def _report(run: TaskRun, info: Any, meta: dict[str, Any]) -> None:
    """Store a task's state as the job's progress.

    Tasks commonly report the numbers "current" and "total", so use those if `info` has them.
    """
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
    """Write a `TaskState` row. Never raise, since storing a state must not fail the task."""
    stands = False
    if meta["status"] == states.SUCCESS:
        try:
            messages.dumps(meta["result"])
        # The job will still end as done, which would be read as SUCCESS. Setting `stands` makes
        # this FAILURE state take precedence over the job's state.
        except EncodeError as error:
            meta = run.meta = meta | unstorable(backend, error)
            stands = True
    try:
        task_states.write(run.task_id, _text(meta), run.ctx.job_id, stands=stands, chord=chord)
    except Error as error:
        log(logging.WARNING, run.ctx, f"could not store its state: {type(error).__name__}")


def leave_as_it_is(adoption: Adoption, run: TaskRun) -> None:
    """Store the task's latest state as final, after it raised `Ignore` or called `replace()`.

    Its job ends as done, so the task would otherwise be reported as SUCCESS.
    """
    if adoption.keeps_results:
        task_states.leave(run.task_id, _text(latest(run)), run.ctx.job_id)


def for_job(adoption: Adoption, result: object) -> Any:
    """Encode a task's result for storing in its job's row.

    If the app has its own result backend, Celery never reads this copy. In that case prefer plain
    JSON, which people can read, to the app's `result_serializer`.
    """
    if not adoption.keeps_results:
        with suppress(EncodeError):
            return messages.plain(result)
    with suppress(EncodeError):
        return messages.plain(packed(adoption.app, {"result": result})["result"])
    return result  # It cannot be encoded. The job will still end as done, and record why.
