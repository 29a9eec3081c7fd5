"""Runs the jobs of a queue on Celery workers."""

from __future__ import annotations

import sys
from collections import deque
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from celery import Celery, signals
from django.core.exceptions import ImproperlyConfigured

if TYPE_CHECKING:
    from ...runtime.worker.publisher import Message

TASK = "django_zmsched.run"
_PATIENCE = 10
#: Default broker options, which the app may override. Without them a dead broker hangs us for ever.
_TRANSPORT_OPTIONS = {
    "max_retries": 0,
    "confirm_publish": True,
    "read_timeout": _PATIENCE,
    "write_timeout": _PATIENCE,
    "socket_timeout": _PATIENCE,
    "socket_connect_timeout": _PATIENCE,
}
_app: Celery | None = None


def register(app: Celery) -> None:
    """Let this app's workers run relayed jobs, and `CeleryTransport` publish to its broker."""
    global _app
    _app = app
    # Acknowledge on receipt: our table tracks unfinished jobs, so the broker need not redeliver.
    app.task(name=TASK, shared=False, ignore_result=True, acks_late=False)(_run)
    signals.worker_process_shutdown.connect(_leave)
    signals.worker_shutdown.connect(_leave)


def _run(job_id: str, token: int, name: str, **others: object) -> None:
    from ...runtime.relay import receiver

    receiver.of_this_process().run(job_id, token, name)


def _leave(**signal: object) -> None:
    if receiver := sys.modules.get("django_zmsched.runtime.relay.receiver"):
        receiver.leave()


class CeleryTransport:
    """Publishes each job to the Celery queue that has the same name as the job's queue.

    Jobs in the queue "default" go to the Celery app's default queue.
    """

    def __init__(self) -> None:
        if _app is None:
            raise ImproperlyConfigured(
                "no Celery app is registered; call django_zmsched.contrib.celery.register(app) "
                "where the app is made, and import that module in the project's __init__.py"
            )
        self._app = _app
        self._connection: Any = None
        #: The app's brokers, with the one that worked last at the front.
        self._urls: deque[str | None] = deque()

    def publish(self, message: Message) -> None:
        # Try each broker here, since kombu fails over only when it retries, which is turned off.
        self._urls = self._urls or deque(self._app.connection_for_write().alt or [None])
        for others_left in reversed(range(len(self._urls))):
            try:
                return self._send(message)
            except Exception:
                broken, self._connection = self._connection, None
                self._urls.rotate(-1)
                if broken is not None:
                    broken.collect()
                if not others_left:
                    raise
        return None

    def _send(self, message: Message) -> None:
        conf = self._app.conf
        if self._connection is None:
            options = {**_TRANSPORT_OPTIONS, **conf.broker_transport_options}
            self._connection = self._app.connection_for_write(
                self._urls[0], transport_options=options
            )
        self._app.send_task(
            TASK,
            kwargs=asdict(message),
            queue=conf.task_default_queue if message.queue == "default" else message.queue,
            shadow=message.name,
            connection=self._connection,
            ignore_result=True,
            retry=False,
            confirm_timeout=_PATIENCE,
        )
