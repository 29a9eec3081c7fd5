"""A result backend that reads jobs, for an app that has no backend of its own."""

import math
from contextlib import suppress
from typing import Any

from celery import states
from celery.backends.base import BaseBackend
from celery.exceptions import TaskRevokedError
from django.db import Error
from kombu.exceptions import EncodeError

from ... import clock
from ...declare.results import PENDING as RESULT_PENDING
from ...models import Job, TaskState
from . import (
    chords,
    current,
    failures,
    internals,
    messages,
    packing,
    run_states,
    task_states,
    waiting,
)
from .adoption import Adoption
from .run_states import PENDING, VALUES, WRITTEN

#: Maps a job's state to the Celery states that agree with it. A stored Celery state that is not
#: listed for its job's state is out of date.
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
        super().__init__(app)
        self.adoption, self._in_full = adoption, bool(app.conf.result_extended)

    def _store_result(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any = None,
        request: Any = None,
        **_: Any,
    ) -> Any:
        run, chord = current.run_of(task_id), getattr(request, "chord", None) and request.group
        is_plain = not (chord or self._in_full or getattr(request, "children", True))
        if run and is_plain and state == states.SUCCESS and result is None:
            # The task returned None, so nothing needs storing beyond the job's own row.
            run.meta = {"status": state, "result": None}
            return result
        meta = internals.result_meta(self, result, state, traceback, request)
        if state not in states.READY_STATES and state != states.RETRY:
            meta[WRITTEN] = clock.current().now().timestamp()
        if run:
            run_states.keep(self, run, meta, chord, in_full=self._in_full)
        elif chord or not self._stays_on_broker(request):
            write(task_id, run_states.packed(self.app, meta), chord)
        return result

    def _stays_on_broker(self, request: Any) -> bool:
        """Whether the request is for a task that is not adopted, and so runs on a Celery worker.

        The app had no result backend before adoption, so such a task's state need not be stored.
        """
        name = getattr(request, "task", None)
        return bool(name and self.adoption and not self.adoption.takes(name))

    def _get_task_meta_for(self, task_id: str) -> dict[str, Any]:
        run = current.run_of(task_id)
        if run and run.meta:
            meta = messages.revived(run_states.latest(run))
        else:
            meta = self._read(str(task_id))
        meta = {
            key: packing.unpack(value, self.accept) if self._is_packed(key, value) else value
            for key, value in meta.items()
            if key != WRITTEN
        }
        decoded: dict[str, Any] = self.meta_from_decoded(
            {"traceback": None, "children": [], "date_done": None, **meta, "task_id": task_id}
        )
        if decoded["status"] in states.PROPAGATE_STATES:
            self._last_failed = task_id
        return decoded

    def _is_packed(self, key: str, value: object) -> bool:
        return key in VALUES and self.serializer != "json" and packing.is_packed(value)

    def is_cached(self, task_id: str) -> bool:
        """Whether this is the failed task whose state was read most recently.

        Nothing is really cached. Celery looks only among cached results for the member to name in a
        chord's error, so we claim that this one is.
        """
        return task_id == self._last_failed

    @current.outside_event_loop
    def _read(self, task_id: str) -> dict[str, Any]:
        # Read the job before the task's state. They are written in the opposite order, so a
        # finished job is never seen without its state.
        job, kept = task_states.newest_job(task_id), task_states.read(task_id)
        said = _if_still_true(kept, job) if kept else None
        if job is None:
            return said or PENDING
        live = job.state == "running" and (said or PENDING)["status"] not in states.READY_STATES
        if live and (detail := job.progress_detail) and "state" in detail:
            own = {"status": detail["state"], "result": messages.revived(detail.get("meta"))}
            return run_states.later({**own, WRITTEN: detail.get("at", math.inf)}, said)
        if said or not job.finished or job.result_json == RESULT_PENDING:
            return said or PENDING
        if why := job.why_no_result:
            meta = run_states.unstorable(self, EncodeError(why))
        elif job.state == "done":
            meta = {"status": states.SUCCESS, "result": messages.revived(job.result)}
        else:
            revoked = isinstance(error := failures.error_of(job), TaskRevokedError)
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
        # Wake the job that waits for the chord. It also polls, so a failure here only delays it.
        with suppress(Error):
            task_states.wake(str(request.group))

    def _forget(self, task_id: str) -> None:
        write(task_id, PENDING)

    def _save_group(self, group_id: str, result: Any) -> Any:
        write(f"group:{group_id}", {"result": result.as_tuple()})
        return result

    @current.outside_event_loop
    def _restore_group(self, group_id: str) -> Any:
        kept = task_states.read(f"group:{group_id}")
        if kept is None:
            return None
        return {"result": internals.result_of(self.app, messages.loads(kept.plain_text)["result"])}

    @current.outside_event_loop
    def _delete_group(self, group_id: str) -> None:
        task_states.delete(f"group:{group_id}")


def _if_still_true(kept: TaskState, job: Job | None) -> dict[str, Any] | None:
    meta: dict[str, Any] = messages.loads(kept.plain_text)
    if job is None:
        return meta
    if kept.job_id != job.id:  # The state is an older job's, whose task id has been reused.
        return None
    holds = kept.stands or job.state == "running" or meta["status"] in _STILL_TRUE[job.state]
    return meta if holds or (WRITTEN in meta and not job.finished) else None


@current.outside_event_loop
def write(task_id: str, meta: dict[str, Any], chord: str | None = None) -> None:
    """Store a task's state from outside the task. The task itself uses `run_states.keep`."""
    job = task_states.newest_job(task_id := str(task_id))
    # With `stands`, this state takes precedence over the job's own. That is safe if the job is
    # missing or done. It is also safe to store a final state for a running job, as happens when the
    # tasks that replaced it have ended. It is not safe for a dead job, which may be replayed.
    ended = meta.get("status") in states.READY_STATES
    stands = job is None or job.state == "done" or (ended and job.state == "running")
    task_states.write(
        task_id, messages.dumps(meta), job.id if job else None, stands=stands, chord=chord
    )
