"""Makes a job of a task, which Celery's own tracer runs."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ClassVar

from celery import signals, states
from celery.exceptions import SoftTimeLimitExceeded, WorkerLostError

from ...common.watchdog import Alarm
from ...declare.handlers import Handler
from ...declare.jobspec import DeclaredJob
from ...exceptions import GiveUp, InvalidPayload, Retry, Snooze
from ...execution.context import JobContext, execution_of, on_abort
from ...store.records import Revision
from . import (
    chords,
    current,
    internals,
    messages,
    options,
    results,
    revoking,
    sending,
    worker_signals,
)
from .adoption import Adoption
from .current import Run
from .messages import Message
from .worker_signals import HOSTNAME

# The error is raised again, and so logged with its job.
logging.getLogger("celery.app.trace").addFilter(
    lambda record: not (current.run.get() and internals.describes_failure(record))
)


@dataclass(frozen=True)
class CeleryHandler(Handler):
    job: "CeleryJob"
    isolates_some: ClassVar[bool] = True
    overlaps: ClassVar[bool] = True

    def decode(self, payload_json: str) -> dict[str, Any]:
        self.check(payload := messages.decode(payload_json))
        return dict(payload)

    def options_for(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a job that has no message yet: what its `apply_async` is going to say."""
        app, task = self.job.adoption.app, self.job.task
        given = arguments.get(messages.OPTIONS, {})
        if not isinstance(given, dict) or not isinstance(
            arguments.get(messages.ARGS, []), list | tuple
        ):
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
        #: None for a task that stays on the broker, and that a schedule sends there.
        self.task = adoption.app.tasks.get(name) if adoption.takes(name) else None
        self.adoption = adoption
        super().__init__(self._handle, options.of_task(adoption.app, name, self.task))

    def _handler(self) -> Handler:
        return CeleryHandler(**vars(super()._handler()), job=self)

    def _handle(self, ctx: JobContext, /, **payload: Any) -> Any:
        self.adoption.app.set_current()  # It is per thread.
        current.run.set(run := Run(ctx, self.name, str(ctx.job_id)))
        message = Message.of(payload) if messages.SENT in payload else self._send(run, payload)
        if message is None:
            return None
        if self.task is None:
            raise GiveUp(f"{self.name} is no longer an adopted task")
        run.task_id, run.retries = message.id, message.headers["retries"] + ctx.attempt - 1
        if (
            self.name != options.UNLOCK
            and _was_claimed_before(ctx)
            and revoking.cancel_if_revoked(run)
        ):
            return None
        if self.name == options.UNLOCK and self.adoption.keeps_results:
            self._gather(run, message)
        state, value = self._trace(message, run)
        if run.held:
            self._retry(run, run.held, value if state == states.RETRY else None)
        if state == states.SUCCESS:
            ignored = message.headers.get("ignore_result", self.task.ignore_result)
            return None if ignored else results.for_job(value)
        if state == states.FAILURE:
            raise value
        if state == states.REJECTED:
            if value.requeue and self.task.acks_late:
                raise Snooze(1) from value
            results.fail(self.task, message, value)
            raise GiveUp(value) from value
        if state == states.RETRY and value.sig is None:
            raise GiveUp(
                "it raised Celery's Retry without self.retry(), which sends nothing"
            ) from value
        results.leave_as_it_is(self.adoption, run)
        return None

    def _send(self, run: Run, payload: Mapping[str, Any]) -> Message | None:
        """Through `apply_async`, which a base class and the publish signals expect to see."""
        app, (args, kwargs) = self.adoption.app, messages.arguments(payload)
        given = {**payload.get(messages.OPTIONS, {}), "task_id": run.task_id}
        if task := app.tasks.get(self.name):
            task.apply_async(args, kwargs, **given)
        else:
            app.send_task(self.name, args, kwargs, **given)
        held, run.held = run.held, None
        return held and Message.of(messages.decode(held.payload_json()))

    def _gather(self, run: Run, message: Message) -> None:
        """Gives Celery's task the chord's members, once they have all ended."""
        app = self.adoption.app
        if (members := chords.members(app, message.kwargs["result"])) is not None:
            message.kwargs["result"], run.stands_for = members, chords.last_task_id(app, members)
        elif message.kwargs.get("max_retries") is None:
            raise Snooze(_next_look(app.now(), run.ctx.enqueued_at))

    def _trace(self, message: Message, run: Run) -> tuple[str, Any]:
        app = self.adoption.app
        hard, soft = options.time_limits(app, self.task, message.headers.get("timelimit"))
        if hard:
            on_abort(run.ctx.signal, None)  # It is killed, and gets no exception to catch.
        # An attempt takes two tokens: one when it is claimed, and one when it ends.
        again = execution_of(run.ctx).claim.token >= 2 * run.ctx.attempt
        request = message.request(HOSTNAME, redelivered=again) | {"retries": run.retries}
        if internals.is_heard(signals.task_received):
            received = internals.received(self.task, request, message.canvas)
            signals.task_received.send(sender=worker_signals.Worker(app), request=received)
            request = received.request_dict
        try:
            with _soft_limit(soft):
                return internals.run(app, self.task, request, message.args, message.kwargs)
        except (SystemExit, MemoryError) as error:
            results.fail(self.task, message, WorkerLostError(f"the task raised {error!r}"))
            raise

    def _retry(self, run: Run, message: Message, asked: Any) -> None:
        ctx, now = run.ctx, self.adoption.app.now()
        delay = max(timedelta(), (message.instant("eta") or now) - now)
        if self.name == options.UNLOCK and message.kwargs.get("max_retries") is None:
            raise Snooze(_next_look(now, ctx.enqueued_at) if self.adoption.keeps_results else delay)
        # Stored as of the first attempt, so that a replay counts from there again.
        message.headers["retries"] -= ctx.attempt
        new, execution = sending.prepare(self.adoption, message), execution_of(ctx)
        kept = {k: v for k, v in execution.options.items() if k != "expires"} | new.options
        execution.revision = Revision(new.payload_json, new.queue, new.priority, kept)
        raise Retry(str(asked or "Retry"), after=delay) from getattr(asked, "exc", None)


def _was_claimed_before(ctx: JobContext) -> bool:
    return execution_of(ctx).claim.token > 1


def _next_look(now: datetime, began: datetime) -> float:
    """A chord's members wake its job. Looking again is for one that ends while the job runs."""
    return min(60, max(0.1, (now - began).total_seconds() / 5))


@contextmanager
def _soft_limit(seconds: float | None) -> Iterator[None]:
    """With a limit, it is isolated, and so has the main thread. The signal is Celery's own."""
    if not seconds or threading.current_thread() is not threading.main_thread() or os.name == "nt":
        yield
        return
    armed = True

    def interrupt(*_: object) -> None:
        if armed:
            raise SoftTimeLimitExceeded()

    def ring() -> None:
        with ringing:
            if armed:
                signal.pthread_kill(main, signal.SIGUSR1)

    main, ringing = threading.get_ident(), threading.Lock()
    earlier, alarm = signal.signal(signal.SIGUSR1, interrupt), Alarm(seconds, ring)
    try:
        yield
    finally:
        armed = False
        with ringing:  # No signal may come once its handler is gone.
            alarm.cancel()
        signal.signal(signal.SIGUSR1, earlier)


def job_of(adoption: Adoption, name: str) -> CeleryJob:
    job: CeleryJob | None = adoption.jobs.get(name)
    if job is None or (job.task and job.task is not adoption.app.tasks.get(name)):
        job = adoption.jobs[name] = CeleryJob(adoption, name)
    return job
