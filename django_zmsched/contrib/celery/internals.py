"""Every use of a name that Celery does not document. A test pins each."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from celery import Celery, signals
from celery.app import trace
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import Reject
from celery.fixups.django import DjangoFixup, DjangoWorkerFixup
from celery.result import result_from_tuple
from celery.utils.time import rate
from celery.worker.request import Request


def wrap_sender(app: Celery, wrapper: Callable[..., Any]) -> None:
    """`wrapper(send, producer, name, message, **options)` gets each message, once it is routed."""
    amqp = app.amqp
    # Celery's own is made at the first message, since making it reads the settings.
    made: list[Callable[..., Any]] = []

    def send(*args: Any, **options: Any) -> Any:
        made[:] = made or [amqp._create_task_sender()]
        return wrapper(made[0], *args, **options)

    amqp.send_task_message = send


def default_backend(app: Celery, make: Callable[[], Any]) -> None:
    """For an app that has no result backend."""

    def get() -> Any:
        configured = type(app)._get_backend(app)
        return make() if isinstance(configured, DisabledBackend) else configured

    app._get_backend = get
    if isinstance(app._backend, DisabledBackend):
        app._backend_cache = app._local.backend = None


def is_heard(signal: Any) -> bool:
    return bool(signal.receivers)


def receivers(signal: Any, sender: object) -> list[Callable[..., Any]]:
    """Without Celery's own for Django, which would run the checks and close our connections."""
    return [
        each
        for each in (signal._live_receivers(sender) if signal.receivers else ())
        if not isinstance(getattr(each, "__self__", None), DjangoFixup | DjangoWorkerFixup)
    ]


def run(app: Celery, task: Any, request: dict[str, Any], args: Any, kwargs: Any) -> tuple[str, Any]:
    """Run a task as a worker does. Returns its state, and its result or its exception."""
    trace._install_stack_protection()  # Or a base class's `__call__` would hide the request.
    # Built each time, and looked up late: Sentry replaces this function, and tests mock `run`.
    tracer = trace.build_tracer(task.name, task, app=app, hostname=request["hostname"])
    try:
        result, ending, *_ = tracer(request["id"], args, kwargs, request)
    except Reject as rejection:  # From a hook such as `on_success`.
        return "REJECTED", rejection
    return (ending.state, ending.retval) if ending else ("SUCCESS", result)


def context(request: dict[str, Any]) -> Any:
    """As a backend and a signal's receivers expect a request."""
    return Context(request)


def received(task: Any, request: dict[str, Any], canvas: dict[str, Any]) -> Any:
    """As the receivers of `task_received` expect it. What they change is in its `request_dict`."""
    body = request["args"], request["kwargs"], canvas
    message = SimpleNamespace(
        headers=request,
        body=body,
        delivery_info=request["delivery_info"],
        properties=request["properties"],
    )
    return Request(message, app=task.app, task=task, hostname=request["hostname"], decoded=True)


def result_of(app: Celery, stored: Any) -> Any:
    """The reverse of a result's `as_tuple()`."""
    return result_from_tuple(stored, app)


def import_tasks(app: Celery) -> None:
    """As a worker does, which is also when `autodiscover_tasks()` acts."""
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
    """Whether it is the tracer's log line about a task's exception."""
    return "description" in getattr(record, "data", ())


def skip_in_beat(service: Any, is_ours: Callable[[str], bool]) -> None:
    scheduler = service.scheduler
    apply = scheduler.apply_entry
    scheduler.apply_entry = lambda entry, **more: (
        None if is_ours(entry.name) else apply(entry, **more)
    )
