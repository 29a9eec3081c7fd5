"""Holds every use of Celery's undocumented names. Each has a test, to catch upgrades."""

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
#: Whether calling `get()` on a result is forbidden in the current task. Outside our jobs this is
#: None, and Celery's own global flag decides.
_join_blocks: ContextVar[bool | None] = ContextVar("zmsched_join_blocks", default=None)


def wrap_sender(app: Celery, wrapper: Callable[..., Any]) -> None:
    """Pass each routed message to `wrapper(send, producer, name, message, **options)`."""
    amqp = app.amqp
    # Create Celery's own sender lazily, since that reads settings which may not be loaded yet.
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
    """Return the route in `options`, or the original one if it leads to a delay exchange.

    On RabbitMQ, Celery may replace the route of a delayed task with such an exchange.
    """
    exchange = getattr(options.get("exchange"), "name", "")
    return _route.get() if exchange.startswith("celery_delayed_") else options


def default_settings() -> Mapping[str, Any]:
    return dict(defaults.DEFAULTS)


def purged_queues(app: Celery) -> list[str]:
    return list(app.amqp.queues.consume_from)


def wrap_purge_command(app: Celery, purge: Callable[[str], int]) -> None:
    """Make the `celery purge` command call `purge`, by faking the broker channel that it opens."""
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
    """List the receivers of a Celery signal.

    Celery's Django fixups are left out, since they would run the checks and close our connections.
    """
    return [
        each
        for each in (signal._live_receivers(sender) if signal.receivers else ())
        if not isinstance(getattr(each, "__self__", None), DjangoFixup | DjangoWorkerFixup)
    ]


def run(app: Celery, task: Any, request: dict[str, Any], args: Any, kwargs: Any) -> tuple[str, Any]:
    """Run a task as a worker does, and return its state with its result or its exception."""
    # Without this Celery patch, a task with a custom `__call__` would lose its `self.request`.
    trace._install_stack_protection()
    # Do not cache Celery's task runner: Sentry patches `build_tracer`, and tests mock `task.run`.
    tracer = trace.build_tracer(task.name, task, app=app, hostname=request["hostname"])
    try:
        value, ending, *_ = tracer(request["id"], args, kwargs, request)
    except Reject as rejection:  # Raised by a hook such as `on_success`, outside the task.
        return "REJECTED", rejection
    return (ending.state, ending.retval) if ending else ("SUCCESS", value)


def forbid_waiting(forbidden: bool) -> None:
    """Set whether a result's `get()` raises, for this context only. Celery's flag is global."""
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
    """Whether Celery would discard the task's result.

    In older Celery versions, a message cannot override a task's `ignore_result=True`.
    """
    if decide := getattr(trace, "get_actual_ignore_result", None):
        return bool(decide(task, request))
    return bool(task.ignore_result or request.ignore_result)


def stores_errors(task: Any, request: Any) -> bool:
    return not ignores_result(task, request) or bool(task.store_errors_even_if_ignored)


def info_of(error: BaseException) -> Any:
    """Return the `ExceptionInfo` that Celery passes to hooks and receivers as `einfo`."""
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def instant(given: datetime | str) -> datetime:
    """Parse an `eta` or `expires` value as a Celery worker does, taking a naive time as UTC."""
    aware: datetime = maybe_make_aware(maybe_iso8601(given))
    return aware


def context(request: dict[str, Any]) -> Any:
    return Context(request)


def received(task: Any, request: dict[str, Any], canvas: dict[str, Any]) -> Any:
    """Build the `Request` object that receivers of the `task_received` signal get.

    A receiver may change it. The caller finds those changes in its `request_dict`.
    """
    body = request["args"], request["kwargs"], canvas
    message = SimpleNamespace(
        headers=request,
        body=body,
        delivery_info=request["delivery_info"],
        properties=request["properties"],
    )
    return Request(message, app=task.app, task=task, hostname=request["hostname"], decoded=True)


def result_of(app: Celery, stored: Any) -> Any:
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
    """Whether this log record is the line that Celery writes when a task raises."""
    return "description" in getattr(record, "data", ())


def apply_in_beat(app: Celery, **entry: Any) -> None:
    """Send a beat entry's task through Celery's own beat scheduler, which Sentry instruments.

    That scheduler would only log an error in sending, so catch the error and raise it here.
    """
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
    return backend._get_result_meta(result, state, traceback, request)
