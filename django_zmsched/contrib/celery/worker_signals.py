"""Sends the signals with which projects set a Celery worker up, and take it down."""

import os
import socket
from collections.abc import Sequence
from typing import Any

from celery import Celery, signals

from ...common.logs import logger
from . import internals

HOSTNAME = f"zmsched@{socket.gethostname()}"


def start(apps: Sequence[Celery], *, isolated: bool) -> None:
    """A child is no fork, so it has to be set up from the beginning."""
    for app in apps[-1:]:  # Receivers are global, and expect each signal once.
        worker = Worker(app)
        _send(signals.celeryd_init, HOSTNAME, instance=worker, conf=app.conf, options={})
        _send(signals.worker_init, worker)
        _send(signals.celeryd_after_setup, HOSTNAME, instance=worker, conf=app.conf)
        _send(signals.worker_process_init, None)
        if not isolated:
            _send(signals.worker_ready, worker)


def stop(apps: Sequence[Celery], *, isolated: bool) -> None:
    for app in apps[-1:]:
        if not isolated:
            _send(signals.worker_shutting_down, HOSTNAME, sig="SIGTERM", how="Warm", exitcode=0)
        _send(signals.worker_process_shutdown, None, pid=os.getpid(), exitcode=0)
        if not isolated:
            _send(signals.worker_shutdown, Worker(app))


class Worker:
    """Stands in as the sender."""

    def __init__(self, app: Celery) -> None:
        self.app, self.hostname = app, HOSTNAME


def _send(signal: Any, sender: object, **named: object) -> None:
    for receiver in internals.receivers(signal, sender):
        try:
            receiver(signal=signal, sender=sender, **named)
        except Exception:
            logger.exception("A receiver of Celery's %s raised", signal.name)
