"""A result backend that reads jobs, for an app that has none.

A plain success is the job's result, and a state on the way is its progress: neither costs a
statement. Whatever else Celery wants to keep is a `TaskState`.
"""

import logging
from contextlib import suppress
from typing import Any

from celery import signals, states
from celery.backends.base import BaseBackend
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from django.db import Error
from kombu.exceptions import EncodeError

from ... import payloads
from ...declare.results import PENDING as RESULT_PENDING
from ...declare.results import why_missing
from ...exceptions import InvalidPayload
from ...execution.observers import log
from ...models import Job, TaskState
from ...store import task_states
from ...store.jobs import operations
from . import chords, current, internals, messages, waiting
from .adoption import Adoption
from .current import Run
from .messages import Message
from .worker_signals import HOSTNAME

_PENDING = {"status": states.PENDING, "result": None}
#: By a job's state, those of Celery's that its own run may have written and that still hold.
_STILL_TRUE = {
    "done": {states.SUCCESS},
    "dead": {states.FAILURE},
    "cancelled": {states.FAILURE, states.REVOKED},
    "pending": {states.RETRY},
    "published": {states.RETRY},
}


class JobBackend(BaseBackend):  # type: ignore[misc]
    supports_autoexpire = True
    _last_failed: str | None = None

    def __init__(self, app: Any, adoption: Adoption | None = None, **ignored: Any) -> None:
        super().__init__(app, serializer="json", accept=["json"])
        self.adoption = adoption

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        meta = self._get_result_meta(result, state, traceback, request)
        chord = getattr(request, "chord", None) and request.group
        if run := current.run_of(task_id):
            _keep_own(self, run, meta, chord, in_full=bool(self.app.conf.result_extended))
        elif chord or not self._stays_on_broker(request):
            write(task_id, meta, chord)
        return result

    def _stays_on_broker(self, request: Any) -> bool:
        """Its worker had nowhere to keep its result, and need not begin to."""
        name = getattr(request, "task", None)
        return bool(name and self.adoption and not self.adoption.takes(name))

    def _get_task_meta_for(self, task_id: str) -> dict[str, Any]:
        run = current.run_of(task_id)
        meta = messages.revived(run.meta) if run and run.meta else self._read(str(task_id))
        decoded: dict[str, Any] = self.meta_from_decoded(
            {"traceback": None, "children": [], "date_done": None, **meta, "task_id": task_id}
        )
        if decoded["status"] in states.PROPAGATE_STATES:
            self._last_failed = task_id
        return decoded

    def is_cached(self, task_id: str) -> bool:
        """Celery asks only so that a chord's error can name the member that failed."""
        return task_id == self._last_failed

    @current.outside_event_loop
    def _read(self, task_id: str) -> dict[str, Any]:
        # The job first: a state is written before the end that it explains.
        job, kept = task_states.newest_job(task_id), task_states.read(task_id)
        said = _if_still_true(kept, job) if kept else None
        if job is None:
            return said or _PENDING
        live = job.state == "running" and (said or _PENDING)["status"] not in states.READY_STATES
        if live and (detail := job.progress_detail) and "state" in detail:
            return {"status": detail["state"], "result": messages.revived(detail.get("meta"))}
        if said or not job.finished or job.result_json == RESULT_PENDING:
            return said or _PENDING
        if why := why_missing(job.result_json):
            meta = _unstorable(self, EncodeError(why))
        elif job.state == "done":
            meta = {"status": states.SUCCESS, "result": messages.revived(job.result)}
        else:
            revoked = isinstance(error := error_of(job), TaskRevokedError)
            meta = {"status": states.REVOKED if revoked else states.FAILURE}
            meta |= {"result": self.prepare_exception(error), "traceback": job.error or None}
        return {**meta, "date_done": job.finished_at}

    def wait_for(
        self, task_id: str, timeout: Any = None, *_: Any, on_interval: Any = None, **more: Any
    ) -> Any:
        return waiting.wait(self.get_task_meta, task_id, timeout, on_interval)

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        chords.add(chord_id, result)

    def on_chord_part_return(self, request: Any, *ending: Any, **more: Any) -> None:
        with suppress(Error):  # The chord's job also looks by itself.
            operations.wake(task_states.jobs_of(str(request.group)))

    def _forget(self, task_id: str) -> None:
        write(task_id, _PENDING)

    def _save_group(self, group_id: str, result: Any) -> Any:
        write(f"group:{group_id}", {"result": result.as_tuple()})
        return result

    @current.outside_event_loop
    def _restore_group(self, group_id: str) -> Any:
        kept = task_states.read(f"group:{group_id}")
        return kept and {
            "result": internals.result_of(self.app, messages.loads(kept.text)["result"])
        }

    @current.outside_event_loop
    def _delete_group(self, group_id: str) -> None:
        task_states.delete(f"group:{group_id}")


def _if_still_true(kept: TaskState, job: Job | None) -> dict[str, Any] | None:
    meta: dict[str, Any] = messages.loads(kept.text)
    if job is None:
        return meta
    if kept.job_id != job.id:  # The id has been sent again.
        return None
    holds = kept.stands or job.state == "running" or meta["status"] in _STILL_TRUE[job.state]
    return meta if holds else None


@current.outside_event_loop
def write(task_id: str, meta: dict[str, Any], chord: str | None = None) -> None:
    """For anybody but the task's own run."""
    job = task_states.newest_job(task_id := str(task_id))
    # A job that is dead or cancelled may be replayed, and one that has yet to run says more then.
    # One that still runs has been replaced, by a canvas that has ended sooner.
    ended = meta.get("status") in states.READY_STATES
    stands = job is None or job.state == "done" or (ended and job.state == "running")
    task_states.write(
        task_id, messages.dumps(meta), job.id if job else None, stands=stands, chord=chord
    )


def _unstorable(backend: JobBackend, error: EncodeError) -> dict[str, Any]:
    """Return the state of a task whose result cannot be kept. On a worker it is a failure too."""
    return {"status": states.FAILURE, "result": backend.prepare_exception(error)}


def _keep_own(
    backend: JobBackend, run: Run, meta: dict[str, Any], chord: str | None, *, in_full: bool
) -> None:
    state, run.meta = meta["status"], meta
    try:
        if state == states.SUCCESS and not (chord or meta["children"] or in_full):
            payloads.encode(messages.plain(meta["result"]), "the result")
            return
        if state not in states.READY_STATES and state != states.RETRY:
            # Not a row, which nobody would see while the task is inside a transaction.
            _report(run, state, messages.plain(meta["result"]))
            return
    except (InvalidPayload, EncodeError):
        pass
    _write_own(backend, run, meta, chord)


def _report(run: Run, state: str, info: Any) -> None:
    """Most projects name the two numbers so."""
    done, total = map(info.get, ("current", "total")) if isinstance(info, dict) else (0, None)
    counts = all(isinstance(each, int | float) and 0 <= each < 2**63 for each in (done, total))
    detail = {"state": state, "meta": info}
    run.ctx.progress((counts and done) or 0, total if counts else None, detail)


def _text(meta: dict[str, Any]) -> str:
    try:
        return messages.dumps(meta)
    except EncodeError:
        return messages.dumps({**_PENDING, "status": meta["status"]})


def _write_own(backend: JobBackend, run: Run, meta: dict[str, Any], chord: str | None) -> None:
    """It never raises: without a backend, a task could return anything, and ran no query."""
    stands = False
    if meta["status"] == states.SUCCESS:
        try:
            messages.dumps(meta["result"])
        except EncodeError as error:  # The job will be done, so this has to outrank its state.
            meta = run.meta = meta | _unstorable(backend, error)
            stands = True
    try:
        task_states.write(run.task_id, _text(meta), run.ctx.job_id, stands=stands, chord=chord)
    except Error as error:
        log(logging.WARNING, run.ctx, f"could not store its state: {type(error).__name__}")


def leave_as_it_is(adoption: Adoption, run: Run) -> None:
    """After `Ignore` or `replace()`, the job is done and the task has not succeeded."""
    if adoption.keeps_results:
        task_states.leave(run.task_id, _text(run.meta or _PENDING), run.ctx.job_id)


def for_job(result: object) -> Any:
    if result is not None:
        with suppress(EncodeError):
            return messages.plain(result)
    return result  # If it cannot be kept, the job says so, and is done.


def error_of(job: Job) -> Any:
    """For a job whose end Celery's tracer did not see."""
    if job.reason in ("requested", "expired"):
        return TaskRevokedError("revoked" if job.reason == "requested" else "expired")
    if job.error_type == "TimeoutError" and job.timed_out_token is not None:
        return TimeLimitExceeded(job.error_message)
    why = f"{job.error_type}: {job.error_message}" if job.error_type else job.reason
    return WorkerLostError(why) if job.reason != "gave-up" else Exception(why)


def fail(task: Any, message: Message, error: Exception) -> None:
    request = internals.context(message.request(HOSTNAME))
    keeps = not task.ignore_result or task.store_errors_even_if_ignored
    task.backend.mark_as_failure(message.id, error, request=request, store_result=keeps)
    call = {"task_id": message.id, "args": message.args, "kwargs": message.kwargs}
    signals.task_failure.send(sender=task, exception=error, traceback=None, einfo=None, **call)
