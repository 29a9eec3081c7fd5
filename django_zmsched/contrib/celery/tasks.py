"""Wraps a Celery task as a job, whose handler runs it through Celery's own task runner."""

import logging
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NoReturn
from uuid import UUID

from celery import signals, states
from celery.exceptions import WorkerLostError

from ...declare.adapters import Adapter, Revision
from ...declare.jobspec import DeclaredJob
from ...declare.stored_options import NO_OPTIONS, StoredOptions
from ...exceptions import GiveUp, InvalidPayload, Retry, Snooze
from ...execution.context import JobContext, execution_of
from .. import sentry_privacy
from . import (
    chords,
    current,
    disabled_rows,
    failures,
    firing,
    internals,
    messages,
    options,
    pools,
    revoking,
    run_states,
    sending,
    soft_limits,
)
from .adoption import Adoption
from .current import TaskRun
from .messages import TaskMessage
from .worker_signals import HOSTNAME, WorkerStandIn

#: This job option records a `Reject(requeue=True)`, so that the next run counts as redelivered.
_REQUEUED = "requeued"
#: The attribute in which a `Retry` or a `Snooze` carries the job's next message.
_REVISION = "revision"

# Drop Celery's log line about a task's failure, since we re-raise the error and log it ourselves.
logging.getLogger("celery.app.trace").addFilter(
    lambda record: not (current.run.get() and internals.describes_failure(record))
)


class CeleryAdapter(Adapter):
    overlaps = takes_any_interval = True
    carries = (datetime, date, time, Decimal, UUID)
    decode = staticmethod(messages.decode)

    def __init__(self, job: "CeleryJob") -> None:
        self.job = job
        if task := job.task:
            self.pool = pools.of_app(job.adoption.app)
            self.outlives_process = bool(task.acks_late and task.reject_on_worker_lost)
            # With `typing` off, Celery does not hold a call to the function's parameters either.
            self.function = task.run if task.typing else None

    def revision(self, asked: BaseException) -> Revision | None:
        return vars(asked).get(_REVISION)

    def starts_paused(self, schedule: str) -> bool:
        entry = self.job.entries.get(schedule)
        return entry is not None and disabled_rows.is_turned_off(entry["name"])

    def options_for(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Predict the job options, such as the queue, that `apply_async` will choose later."""
        app, task = self.job.adoption.app, self.job.task
        given = arguments.get(messages.OPTIONS, {})
        args = arguments.get(messages.ARGS, [])
        if not isinstance(given, dict) or not isinstance(args, list | tuple):
            raise InvalidPayload(
                f"{messages.ARGS!r} must be a list, and {messages.OPTIONS!r} a dict"
            )
        limits = given.get("time_limit"), given.get("soft_time_limit")
        implied = options.of_time_limits(*options.time_limits(app, task, limits))
        if task and (queue := options.routed(app, task, given, *messages.arguments(arguments))):
            implied["queue"] = options.queue_of(app, task.name, task, queue)
        if task and given.get("priority"):
            implied["priority"] = options.our_priority(app, given["priority"])
        if expires := messages.revived(given.get("expires")) or (task and task.expires):
            implied["expires"] = options.expiry(expires)
        return implied


class CeleryJob(DeclaredJob):
    def __init__(self, adoption: Adoption, name: str) -> None:
        #: The Celery task, or None if it is not adopted and the job only sends it to the broker.
        self.task = adoption.app.tasks.get(name) if adoption.takes(name) else None
        self.adoption, self._may_wait = adoption, pools.may_wait_for_results(adoption.app)
        #: Maps schedule names to the beat entries that fire this job. Discovery fills it in.
        self.entries: dict[str, Mapping[str, Any]] = {}
        isolation = pools.isolation(adoption.app) if self.task else {}
        super().__init__(self._handle, isolation | options.of_task(adoption.app, name, self.task))

    def _adapter(self) -> Adapter:
        return CeleryAdapter(self)

    def _handle(self, ctx: JobContext, /, **payload: Any) -> Any:
        self.adoption.app.set_current()  # Celery keeps the current app per thread.
        current.run.set(run := TaskRun(ctx, self.name, str(ctx.job_id)))
        if (message := self._message(run, payload)) is None:
            return None
        run.task_id, run.retries = message.id, message.headers["retries"] + ctx.attempt - 1
        if self.name != options.UNLOCK and revoking.cancel_if_revoked(ctx):
            return None
        if self.name == options.UNLOCK and self.adoption.keeps_results:
            self._gather(run, message)
        internals.forbid_waiting(not self._may_wait)
        request = self._request(run, message)
        state, value = self._trace(run, message, request)
        if run.held:
            self._retry(run, run.held, value if state == states.RETRY else None)
        if state == states.SUCCESS:
            if value is None or internals.ignores_result(self.task, internals.context(request)):
                return None
            return run_states.for_job(self.adoption, value)
        if state == states.FAILURE:
            raise value
        if state == states.REJECTED:
            self._reject(ctx, message, value)
        if state == states.RETRY and value.sig is None:
            raise GiveUp(
                "it raised Celery's Retry without self.retry(), which sends nothing"
            ) from value
        run_states.leave_as_it_is(self.adoption, run)
        return None

    def _message(self, run: TaskRun, payload: Mapping[str, Any]) -> TaskMessage | None:
        """Return the Celery message that this job is to run.

        A job without a stored message first sends its task through Celery to get one. If that
        message goes to the broker or becomes another job, there is nothing to run here, so return
        None.
        """
        job_options = execution_of(run.ctx).options
        if messages.SENT not in payload:
            entry = self.entries.get(job_options.schedule or "")
            firing.send(self.adoption.app, run.ctx, payload, entry)
            held, run.held = run.held, None
            if held is None:
                return None
            payload = messages.decode(held.payload_json())
            job_options = NO_OPTIONS.with_others(**{messages.PACKED: True})
        if self.task is None:
            raise GiveUp(f"{self.name} is no longer an adopted task")
        message = TaskMessage.of(payload)
        try:
            message.unpack(self.adoption.app, job_options)
        except Exception as error:
            failures.report(self.task, message, error)
            raise
        return message

    def _request(self, run: TaskRun, message: TaskMessage) -> dict[str, Any]:
        execution = execution_of(run.ctx)
        claim = execution.claim
        again = claim.crashes or claim.setbacks or _REQUEUED in execution.options.others
        request = message.request(HOSTNAME, redelivered=bool(again)) | {"retries": run.retries}
        if not internals.is_heard(signals.task_received):
            return request
        received = internals.received(self.task, request, message.canvas)
        signals.task_received.send(sender=WorkerStandIn(self.adoption.app), request=received)
        return dict(received.request_dict)

    def _trace(
        self, run: TaskRun, message: TaskMessage, request: dict[str, Any]
    ) -> tuple[str, Any]:
        app = self.adoption.app
        _, soft = options.time_limits(app, self.task, message.headers.get("timelimit"))
        try:
            with soft_limits.enforced(soft), sentry_privacy.around_celery_task():
                return internals.run(app, self.task, request, message.args, message.kwargs)
        except BaseException as error:
            # A MemoryError or SystemExit would kill a Celery worker, so report it as Celery reports
            # a lost worker. An ordinary exception can only come from an error callback, and by then
            # Celery has already reported the task's failure.
            is_fatal = isinstance(error, MemoryError) or not isinstance(error, Exception)
            adapter = execution_of(run.ctx).handler.adapter
            runs_again = adapter.outlives_process and isinstance(error, SystemExit)
            if is_fatal and not (runs_again or run.ctx.signal.aborted):
                failures.report(self.task, message, WorkerLostError(f"the task raised {error!r}"))
            raise

    def _reject(self, ctx: JobContext, message: TaskMessage, rejection: Any) -> NoReturn:
        if rejection.requeue and self.task and self.task.acks_late:
            execution = execution_of(ctx)
            kept = execution.options._replace(expires=None).with_others(**{_REQUEUED: True})
            claim = execution.claim
            priority = options.our_priority(self.adoption.app, message.priority)
            revision = Revision(claim.payload_json, claim.queue, priority, kept)
            raise _revising(Snooze(1), revision) from rejection
        failures.report(self.task, message, rejection)
        raise GiveUp(rejection) from rejection

    def _gather(self, run: TaskRun, message: TaskMessage) -> None:
        """If all of a chord's members have ended, put them in the `chord_unlock` message.

        Otherwise snooze the job, unless it has `max_retries`, in which case Celery's own code
        retries.
        """
        app = self.adoption.app
        if (members := chords.members(app, message.kwargs["result"])) is not None:
            message.kwargs["result"], run.stands_for = members, chords.last_task_id(app, members)
            if root_id := chords.root_of(run.stands_for):
                message.headers["root_id"] = root_id
        elif message.kwargs.get("max_retries") is None:
            raise Snooze(_next_look(app.now(), run.ctx.enqueued_at))

    def _retry(self, run: TaskRun, message: TaskMessage, asked: Any) -> None:
        ctx, now = run.ctx, self.adoption.app.now()
        delay = max(timedelta(), (message.instant("eta") or now) - now)
        if self.name == options.UNLOCK and message.kwargs.get("max_retries") is None:
            raise Snooze(_next_look(now, ctx.enqueued_at) if self.adoption.keeps_results else delay)
        # A run's retry count is this header plus the job's earlier attempts, so subtract those
        # here. A replay resets the job's attempts, and so restarts the retry count too.
        message.headers["retries"] -= ctx.attempt
        new, execution = sending.prepare(self.adoption, message), execution_of(ctx)
        old = execution.options._replace(expires=None)
        kept = old.with_others(**{_REQUEUED: None, messages.PACKED: None}).as_dict()
        merged = StoredOptions.from_dict(kept | new.options.as_dict())
        revision = Revision(new.payload_json, new.queue, new.priority, merged)
        retry = _revising(Retry(str(asked or "Retry"), after=delay), revision)
        raise retry from getattr(asked, "exc", None)


def _revising(asked: Exception, revision: Revision) -> Exception:
    vars(asked)[_REVISION] = revision
    return asked


def _next_look(now: datetime, began: datetime) -> float:
    """Return how many seconds to wait before checking again whether a chord has finished.

    Members wake the waiting job when they end, so this polling matters only if a wake-up is missed.
    """
    return min(60, max(0.1, (now - began).total_seconds() / 5))


def job_of(adoption: Adoption, name: str) -> CeleryJob:
    job: CeleryJob | None = adoption.jobs.get(name)
    if job is None or (job.task and job.task is not adoption.app.tasks.get(name)):
        job = adoption.jobs[name] = CeleryJob(adoption, name)
    return job
