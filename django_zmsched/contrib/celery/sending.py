"""Stores a message as a job, where Celery would have published it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...common import values
from ...declare import jobspec, middleware
from ...declare.prepared import Prepared
from ...declare.stored_options import StoredOptions
from ...enqueueing import api
from ...exceptions import InvalidOption
from ...models import Job
from ...store import db
from ...store.jobs import inserts
from . import current, immediate, internals, messages, options, packing, revoking, waiting
from .adoption import Adoption
from .messages import TaskMessage

_PROPERTIES = ("app_id", "cluster_id", "message_id", "timestamp", "type", "user_id")


class _Producer:
    """Stands in for kombu's producer, so that Celery's sender still runs and sends its signals."""

    def __init__(self, adoption: Adoption, real: Any, queue: str) -> None:
        self._adoption, self._queue, self.connection = adoption, queue, real.connection

    def publish(self, body: Any, serializer: str, headers: Any = None, **properties: Any) -> None:
        if not isinstance(body, tuple | list):
            raise InvalidOption(
                "an adopted task takes task_protocol 2 alone; "
                "change it, or leave it on the broker with adopt(app, tasks=[...])"
            )
        args, kwargs, canvas = body
        priority = properties.get("priority")
        if priority is None and options.is_on_redis(self._adoption.app):
            priority = 0  # Celery on Redis reports a missing priority as 0, so do the same.
        message = TaskMessage([*args], kwargs, headers, canvas, self._queue, priority)
        message.properties = {each: properties[each] for each in _PROPERTIES if each in properties}
        if serializer != "json" or not messages.RESERVED.isdisjoint(kwargs):
            message.body = packing.pack(body, serializer)
        _accept(self._adoption, message)


def send(
    adoption: Adoption,
    original: Callable[..., Any],
    producer: Any,
    name: str,
    message: Any,
    **given: Any,
) -> Any:
    if not adoption.takes(name):
        return original(producer, name, message, **given)
    queue = options.destination(adoption.app, internals.real_route(given))
    ours = _Producer(adoption, producer, queue)
    # Drop the task-sent event, which would go to a broker where nothing listens.
    return original(ours, name, internals.without_event(message), **given)


def _accept(adoption: Adoption, message: TaskMessage) -> None:
    own = current.run.get()
    if own and own.stands_for and message.headers["parent_id"] == own.task_id:
        message.headers["parent_id"] = own.stands_for
    prepared, run = prepare(adoption, message), current.run_of(message.id)
    if run and not run.held and run.name == prepared.name and _is_next(run, message):
        run.held = message
    else:
        _store(adoption, prepared, message)


def _is_next(run: current.TaskRun, message: TaskMessage) -> bool:
    """Whether the running job should run this message itself, instead of storing a new job.

    That is so for the job's first message, unless it is delayed, and for a retry. It is not so for
    a message from `replace()`, which has the same task id.
    """
    return (
        not message.headers["eta"] if run.retries < 0 else message.headers["retries"] > run.retries
    )


def prepare(adoption: Adoption, message: TaskMessage) -> Prepared:
    app, name = adoption.app, values.name(message.headers["task"], "a task's name")
    task = app.tasks.get(name)
    prepared = Prepared(
        name,
        message.payload_json(),
        values.queue(options.queue_of(app, name, task, message.queue), "queue"),
        values.integer(options.our_priority(app, message.priority), "priority"),
        # The job that waits for a chord takes the chord's id, so that members can find and wake it.
        task_id=values.key(message.args[0] if name == options.UNLOCK else message.id, "task_id"),
        limit_key=limit.name if (limit := options.limit_of(app, task)) else None,
        encrypted=jobspec.is_encrypted_by_default(),
    )
    limits = options.time_limits(app, task, message.headers.get("timelimit"))
    expires = message.instant("expires")
    prepared.options = StoredOptions(
        **options.of_time_limits(*limits),
        expires=expires and values.instant(expires, "expires"),
        others={messages.PACKED: True} if message.body else {},
    )
    if eta := message.instant("eta"):
        prepared.due_at = values.instant(eta, "eta")
    return prepared


@current.outside_event_loop
def _store(adoption: Adoption, prepared: Prepared, message: TaskMessage) -> None:
    insert = partial(_insert, prepared := middleware.outgoing(prepared), message)
    if immediate.applies(adoption, message):
        immediate.store(prepared, insert)
    else:
        api.run_if_eager(insert())


def _insert(prepared: Prepared, message: TaskMessage) -> Job:
    # A task that was revoked with `terminate` may keep running, since its thread cannot be killed.
    # Any further tasks that it sends are stored as cancelled.
    orphan = (run := current.run.get()) and run.ctx.signal.reason == "cancelled"
    if message.headers.get("parent_id") and (orphan or revoking.was_revoked_unsent(message.id)):
        with db.write():
            (job := inserts.insert(prepared)).cancel()
    else:
        job = inserts.insert(prepared)
        waiting.note_sent(message.id)
    return job
