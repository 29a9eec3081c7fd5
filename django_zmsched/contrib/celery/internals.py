"""Holds every use of a name that Celery does not document. A test pins each."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from datetime import datetime
from functools import cache
from types import MappingProxyType, SimpleNamespace
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, result, signals
from celery.app import defaults, trace
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import Reject
from celery.fixups.django import DjangoFixup, DjangoWorkerFixup
from celery.result import result_from_tuple
from celery.utils.time import maybe_iso8601, maybe_make_aware, rate
from celery.worker.request import Request

#: The route that the app's router last chose in this context.
_route: ContextVar[Mapping[str, Any]] = ContextVar("zmsched_route", default=MappingProxyType({}))
#: Whether `get()` would block a worker. None outside our jobs, where Celery's own global holds.
_join_blocks: ContextVar[bool | None] = ContextVar("zmsched_join_blocks", default=None)


def wrap_sender(app: Celery, wrapper: Callable[..., Any]) -> None:
    """Pass each routed message to `wrapper(send, producer, name, message, **options)`."""
    amqp = app.amqp
    # Celery's own sender is made at the first message, since making it reads the settings.
    sender = cache(amqp._create_task_sender)
    amqp.send_task_message = lambda *args, **options: wrapper(sender(), *args, **options)


def note_routes(app: Celery) -> None:
    """Have the app's routers remember their last answer, for `real_route`."""
    amqp, make = app.amqp, app.amqp.Router

    def noting(*args: Any, **options: Any) -> Any:
        router = make(*args, **options)
        choose = router.route

        def route(*args: Any, **options: Any) -> Any:
            _route.set(dict(chosen := choose(*args, **options)))
            return chosen

        router.route = route
        return router

    amqp.Router = noting
    vars(amqp).pop("router", None)


def real_route(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undo the detour through RabbitMQ's delay exchanges that a date takes with quorum queues."""
    exchange = getattr(options.get("exchange"), "name", "")
    return _route.get() if exchange.startswith("celery_delayed_") else options


def default_settings() -> Mapping[str, Any]:
    return dict(defaults.DEFAULTS)


def purged_queues(app: Celery) -> list[str]:
    """Return the queues that Celery's own `control.purge()` would empty."""
    return list(app.amqp.queues.consume_from)


def wrap_purge_command(app: Celery, purge: Callable[[str], int]) -> None:
    """Send the `celery purge` command to `purge`. It bypasses `app.control` for a raw channel."""
    connect = app.connection_for_write

    def connection(*args: Any, **options: Any) -> Any:
        if sys._getframe(1).f_globals["__name__"] != "celery.bin.purge":
            return connect(*args, **options)
        channel = SimpleNamespace(queue_purge=purge)
        return nullcontext(SimpleNamespace(default_channel=channel, channel_errors=()))

    app.connection_for_write = connection


def purge_on_broker(app: Celery, queue: str) -> int:
    with app.connection_for_write() as connection:
        try:
            return connection.default_channel.queue_purge(queue) or 0
        except connection.channel_errors:  # The broker has no such queue.
            return 0


def default_backend(app: Celery, make: Callable[[], Any]) -> None:
    """Have `make` supply the result backend, if the app has configured none."""

    def get() -> Any:
        configured = type(app)._get_backend(app)
        return make() if isinstance(configured, DisabledBackend) else configured

    app._get_backend = get
    if isinstance(app._backend, DisabledBackend):
        app._backend_cache = app._local.backend = None


def is_heard(signal: Any) -> bool:
    return bool(signal.receivers)


def receivers(signal: Any, sender: object) -> list[Callable[..., Any]]:
    """List a signal's receivers.

    Celery's own for Django are left out: they would run the checks and close our connections.
    """
    return [
        each
        for each in (signal._live_receivers(sender) if signal.receivers else ())
        if not isinstance(getattr(each, "__self__", None), DjangoFixup | DjangoWorkerFixup)
    ]


def run(app: Celery, task: Any, request: dict[str, Any], args: Any, kwargs: Any) -> tuple[str, Any]:
    """Run a task as a worker does, and return its state with its result or its exception."""
    trace._install_stack_protection()  # It keeps a custom `__call__` from hiding the request.
    # Build the tracer each time: Sentry replaces `build_tracer`, and tests mock a task's `run`.
    tracer = trace.build_tracer(task.name, task, app=app, hostname=request["hostname"])
    try:
        value, ending, *_ = tracer(request["id"], args, kwargs, request)
    except Reject as rejection:  # A hook such as `on_success` has raised it.
        return "REJECTED", rejection
    return (ending.state, ending.retval) if ending else ("SUCCESS", value)


def forbid_waiting(forbidden: bool) -> None:
    """Have `get()` raise in this context alone. Celery's own switch is for the whole process."""
    _make_switch_local()
    _join_blocks.set(forbidden)


@cache
def _make_switch_local() -> None:
    read, write = result.task_join_will_block, result._set_task_join_will_block

    def blocks() -> Any:
        return read() if (own := _join_blocks.get()) is None else own

    def set_blocks(value: bool) -> None:
        (write if _join_blocks.get() is None else _join_blocks.set)(value)

    result.task_join_will_block, result._set_task_join_will_block = blocks, set_blocks


def ignores_result(task: Any, request: Any) -> bool:
    """Whether the tracer drops the result. In older Celery, a message cannot overrule the task."""
    if decide := getattr(trace, "get_actual_ignore_result", None):
        return bool(decide(task, request))
    return bool(task.ignore_result or request.ignore_result)


def stores_errors(task: Any, request: Any) -> bool:
    return not ignores_result(task, request) or bool(task.store_errors_even_if_ignored)


def info_of(error: BaseException) -> Any:
    """Return the `einfo` that hooks and receivers get with an error."""
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def instant(given: datetime | str) -> datetime:
    """Read an `eta` or an `expires` as a worker does, which takes a naive one for UTC."""
    aware: datetime = maybe_make_aware(maybe_iso8601(given))
    return aware


def context(request: dict[str, Any]) -> Any:
    """Wrap a request in the `Context` that backends and signal receivers expect."""
    return Context(request)


def received(task: Any, request: dict[str, Any], canvas: dict[str, Any]) -> Any:
    """Build the `Request` for `task_received`. Receivers' changes end up in its `request_dict`."""
    body = request["args"], request["kwargs"], canvas
    message = SimpleNamespace(
        headers=request,
        body=body,
        delivery_info=request["delivery_info"],
        properties=request["properties"],
    )
    return Request(message, app=task.app, task=task, hostname=request["hostname"], decoded=True)


def result_of(app: Celery, stored: Any) -> Any:
    """Rebuild a result from what its `as_tuple()` returned."""
    return result_from_tuple(stored, app)


def import_tasks(app: Celery) -> None:
    """Import the app's tasks as a worker does, which also triggers `autodiscover_tasks()`."""
    for receiver in receivers(signals.import_modules, app):
        receiver(signal=signals.import_modules, sender=app)
    for module in app.loader.default_modules:
        app.loader.import_task_module(module)
    app.finalize()


def per_second(rate_limit: Any) -> float:
    return float(rate(rate_limit))


def without_event(message: Any) -> Any:
    return message._replace(sent_event=None)


def describes_failure(record: Any) -> bool:
    """Whether a log record is the tracer's line about a task's exception."""
    return "description" in getattr(record, "data", ())


def apply_in_beat(app: Celery, **entry: Any) -> None:
    """Send an entry through beat's scheduler, which Sentry patches. Unlike beat, raise errors."""
    from celery import beat

    errors: list[BaseException] = []

    class Scheduler(beat.Scheduler):  # type: ignore[misc]
        def apply_async(self, *args: Any, **options: Any) -> None:
            try:
                super().apply_async(*args, **options)
            except beat.SchedulingError as error:
                errors.append(error.__context__ or error)

    Scheduler(app, lazy=True).apply_entry(beat.ScheduleEntry(app=app, **entry))
    if errors:
        raise errors[0]


def is_lazy(argument: object) -> bool:
    """Whether an argument is a function that beat calls for its value each time the entry fires."""
    return any(each.__name__ == "BeatLazyFunc" for each in type(argument).__mro__)


def skip_in_beat(service: Any, is_ours: Callable[[str], bool]) -> None:
    scheduler = service.scheduler
    apply = scheduler.apply_entry
    scheduler.apply_entry = lambda entry, **more: (
        None if is_ours(entry.name) else apply(entry, **more)
    )


def result_meta(backend: Any, result: Any, state: str, traceback: Any, request: Any) -> Any:
    """Return what Celery's own backends would store about a task's state."""
    return backend._get_result_meta(result, state, traceback, request)
