"""Replaces the parts of an app that would use a broker. It loads before Django is set up."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import django
from celery import Celery
from django.apps import apps
from django.conf import settings

from ... import clock, conf
from ...common.logs import logger
from . import internals

if TYPE_CHECKING:
    from .adoption import Adoption


def install(adoption: Adoption) -> None:
    app = adoption.app
    internals.wrap_sender(app, partial(_send, adoption))
    internals.note_routes(app)
    internals.default_backend(app, partial(_backend, adoption))
    internals.wrap_purge_command(app, lambda queue: app.control.purge_queue(queue))
    app.control_cls = partial(_control, adoption)
    vars(app).pop("control", None)
    app.now = partial(_now, app, app.now)
    app.producer_or_acquire = partial(_producer, app, app.producer_or_acquire)
    events = app.events
    events.default_dispatcher = partial(_dispatcher, adoption, events.default_dispatcher)


def set_django_up() -> None:
    """Set Django up if needed: `celery call` and scripts may send tasks without having done so."""
    if not (apps.ready or apps.loading):
        django.setup()


def _send(adoption: Adoption, *args: Any, **options: Any) -> Any:
    set_django_up()
    from . import sending

    return sending.send(adoption, *args, **options)


def _backend(adoption: Adoption) -> Any:
    set_django_up()
    from .results import JobBackend

    return JobBackend(adoption.app, adoption=adoption)


def _control(adoption: Adoption, app: Celery) -> Any:
    from .control import JobControl

    return JobControl(adoption)


def _now(app: Celery, real: Callable[[], datetime]) -> datetime:
    """Stand in for `app.now`, so that a countdown counts from a test's `FakeClock`."""
    given = clock.current()
    return real() if given is clock.SYSTEM else given.now().astimezone(app.timezone)


def _producer(app: Celery, real: Callable[..., Any], producer: Any = None) -> Any:
    """Bypass Celery's producer pool under EAGER, where nested task calls would exhaust it."""
    is_eager = producer is None and settings.configured and conf.settings().eager
    return _unpooled_producer(app) if is_eager else real(producer)


@contextmanager
def _unpooled_producer(app: Celery) -> Iterator[Any]:
    with app.connection_for_write() as connection:  # The connection opens only if it is used.
        yield app.amqp.Producer(connection, auto_declare=False)


def _dispatcher(
    adoption: Adoption, real: Callable[..., Any], *args: Any, **options: Any
) -> AbstractContextManager[Any]:
    """Drop the events of `send_event()` when there is no broker, rather than fail the task."""
    if adoption.has_broker:
        return real(*args, **options)  # type: ignore[no-any-return]
    return nullcontext(SimpleNamespace(send=lambda kind, **fields: _warn_of_event(kind)))


@cache
def _warn_of_event(kind: str) -> None:
    logger.warning("Celery's events of the type %r are dropped, since there is no broker", kind)
