"""Every use of a name that Celery does not document. A test pins each."""

from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.app import trace
from celery.backends.base import DisabledBackend
from celery.fixups.django import DjangoFixup, DjangoWorkerFixup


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
    result, ending, *_ = tracer(request["id"], args, kwargs, request)
    return (ending.state, ending.retval) if ending else ("SUCCESS", result)


def describes_failure(record: Any) -> bool:
    """Whether it is the tracer's log line about a task's exception."""
    return "description" in getattr(record, "data", ())


def skip_in_beat(service: Any, is_ours: Callable[[str], bool]) -> None:
    scheduler = service.scheduler
    apply = scheduler.apply_entry
    scheduler.apply_entry = lambda entry, **more: (
        None if is_ours(entry.name) else apply(entry, **more)
    )
