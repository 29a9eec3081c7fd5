"""Stores the states that a running task reports, for an app that has no result backend.

A plain success is the job's result, and an interim state, such as STARTED, is its progress: neither
costs a statement. Whatever else Celery wants to keep is a `TaskState`.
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
#: An interim state has its time under this key, to choose between the task's and a caller's.
WRITTEN = "written_at"
#: The parts of a state that hold users' values, and so are in the app's `result_serializer`.
VALUES = ("result", "args", "kwargs")


def later(own: dict[str, Any], others: dict[str, Any] | None) -> dict[str, Any]:
    """Choose between a running task's state and one that somebody else has given it."""
    if others is None or WRITTEN not in others or WRITTEN not in own:
        return own
    # ABORTED always wins, or a task that reports before it checks would never see an abort.
    return others if others["status"] == "ABORTED" or others[WRITTEN] >= own[WRITTEN] else own


@current.outside_event_loop
def latest(run: TaskRun) -> dict[str, Any]:
    own = run.meta or PENDING
    kept = task_states.read(run.task_id) if WRITTEN in own else None
    if kept is None or kept.job_id != run.ctx.job_id:
        return own
    return later(own, messages.loads(kept.text))


def packed(app: Any, meta: dict[str, Any]) -> dict[str, Any]:
    """Encode a state's values with `result_serializer`. Like a backend, it raises `EncodeError`."""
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
    with suppress(EncodeError):  # Such a value is no JSON either, and fails again below.
        meta = packed(backend.app, meta)
    run.meta = meta
    try:
        if state == states.SUCCESS and not (chord or meta["children"] or in_full):
            payloads.encode(messages.plain(meta["result"]), "the result")
            return
        if WRITTEN in meta:
            # Use progress, since nobody would see a row while the task is in a transaction.
            _report(run, info, messages.plain(meta))
            return
    except (InvalidPayload, EncodeError):
        pass
    _write(backend, run, meta, chord)


def _report(run: TaskRun, info: Any, meta: dict[str, Any]) -> None:
    """Report a state as the job's progress. Most projects call the counts current and total."""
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
    """Write a `TaskState`, but never raise: a task that had no backend could not fail this way."""
    stands = False
    if meta["status"] == states.SUCCESS:
        try:
            messages.dumps(meta["result"])
        except EncodeError as error:  # The job will be done, so this failure has to outrank that.
            meta = run.meta = meta | unstorable(backend, error)
            stands = True
    try:
        task_states.write(run.task_id, _text(meta), run.ctx.job_id, stands=stands, chord=chord)
    except Error as error:
        log(logging.WARNING, run.ctx, f"could not store its state: {type(error).__name__}")


def leave_as_it_is(adoption: Adoption, run: TaskRun) -> None:
    """Keep the task's last state after `Ignore` or `replace()`, or it would read as SUCCESS."""
    if adoption.keeps_results:
        task_states.leave(run.task_id, _text(latest(run)), run.ctx.job_id)


def for_job(adoption: Adoption, result: object) -> Any:
    """Return the result for the job's row. With a real backend it is only shown, so prefer JSON."""
    if not adoption.keeps_results:
        with suppress(EncodeError):
            return messages.plain(result)
    with suppress(EncodeError):
        return messages.plain(packed(adoption.app, {"result": result})["result"])
    return result  # If the job cannot store it, the job records why, and is done anyway.
