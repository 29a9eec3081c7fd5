"""Sends Celery's worker start-up and shutdown signals, and calls the matching hooks."""

import os
import socket
from collections.abc import Callable
from typing import Any

from celery import Celery, signals

from ...common.logs import logger
from ...execution.runners.isolated import platforms
from . import bootsteps, internals, pools

NODE = "zmsched@{host}"
#: The host is cut to 60 characters as in a replica's name, so that `inspect` shows the same node.
HOSTNAME = NODE.format(host=socket.gethostname()[:60])


class WorkerStandIn:
    """Stands in for Celery's worker, as the sender of signals and the parent of bootsteps."""

    # Celery's Timer bootstep reads these three attributes from its worker, and then sets `timer`.
    use_eventloop, timer_cls, timer_precision = False, "celery.utils.timer2:Timer", 1.0
    timer: Any = None

    def __init__(self, app: Celery) -> None:
        self.app, self.hostname = app, HOSTNAME
        self.steps: list[Any] = []


class WorkerHooks:
    """Runs the hooks that a Celery worker runs when it starts and stops.

    A replica runs the hooks of Celery's main process. A child process that runs isolated jobs runs
    those of a Celery pool process.
    """

    def __init__(self, app: Celery, *, is_child: bool) -> None:
        self._app, self._is_child, self._worker = app, is_child, WorkerStandIn(app)
        self._steps = bootsteps.Steps(self._worker)
        in_children = pools.uses_processes(app) and platforms.has_process_groups()
        self._runs_tasks = is_child or not in_children

    def initialize(self) -> None:
        """Send Celery's start-up signals, and construct the bootsteps.

        Our child processes do this too. They are not forked, so they do not inherit what the
        signals' receivers set up in the parent.
        """
        app, worker = self._app, self._worker
        _call(app.loader.on_worker_init)
        _send(signals.celeryd_init, HOSTNAME, instance=worker, conf=app.conf, options={})
        _send(signals.worker_init, worker)
        _send(signals.celeryd_after_setup, HOSTNAME, instance=worker, conf=app.conf)
        self._steps.make()

    def start(self) -> None:
        if not self._is_child:
            self._steps.start()
        if self._runs_tasks:
            _call(self._app.loader.on_worker_process_init)
            _send(signals.worker_process_init, None)
        if not self._is_child:
            _send(signals.worker_ready, self._worker)

    def wind_down(self) -> None:
        _send(signals.worker_shutting_down, HOSTNAME, sig="SIGTERM", how="Warm", exitcode=0)

    def stop(self) -> None:
        if self._runs_tasks:
            _send(signals.worker_process_shutdown, None, pid=os.getpid(), exitcode=0)
        if not self._is_child:
            self._steps.stop()
            _call(self._app.loader.on_worker_shutdown)
            _send(signals.worker_shutdown, self._worker)


def _call(hook: Callable[[], object]) -> None:
    try:
        hook()
    except Exception:
        logger.exception("A hook of Celery's loader raised")


def _send(signal: Any, sender: object, **named: object) -> None:
    for receiver in internals.receivers(signal, sender):
        try:
            receiver(signal=signal, sender=sender, **named)
        except Exception:
            logger.exception("A receiver of Celery's %s raised", signal.name)
