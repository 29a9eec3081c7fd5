"""Runs the app's custom Celery bootsteps, if the timer is the only worker part that they need."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from celery import Celery
from kombu.utils.imports import symbol_by_name

from ...common.logs import logger

_TIMER = "celery.worker.components.Timer"


def can_run(step: Any) -> bool:
    step = symbol_by_name(step)
    if step.__module__.startswith("celery."):
        return bool(step.name == _TIMER)
    return all(map(can_run, step.requires))


def left_out(app: Celery) -> list[str]:
    steps = [*app.steps["consumer"], *(each for each in app.steps["worker"] if not can_run(each))]
    return sorted(str(symbol_by_name(each).name) for each in steps)


def _after_what_they_require(steps: Iterable[Any]) -> Iterator[Any]:
    for step in map(symbol_by_name, steps):
        yield from _after_what_they_require(step.requires)
        yield step


def _flags(app: Celery) -> dict[str, Any]:
    """Return the defaults of the flags that the project has added to `celery worker`."""
    command = click.Command("worker", params=[*app.user_options["worker"]])
    return command.make_context("worker", []).params


class Steps:
    """Runs the bootsteps of one worker. A step that raises is logged, and the others still run."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        #: Keep references to the steps, since signals hold a step's receivers only weakly.
        self._made: list[Any] = []

    def make(self) -> None:
        """Construct each step. Child processes do only this, since the parent starts the steps."""
        worker = self._worker
        wanted = filter(can_run, worker.app.steps["worker"])
        for step in dict.fromkeys(_after_what_they_require(wanted)):
            with _logging_errors(step):
                self._made.append(step(worker, **_flags(worker.app)))

    def start(self) -> None:
        self._call("include", self._made)
        self._call("start", self._worker.steps)

    def stop(self) -> None:
        self._call("close", self._worker.steps)
        self._call("stop", reversed(self._worker.steps))
        if self._worker.timer is not None:
            self._worker.timer.stop()

    def _call(self, method: str, steps: Iterable[Any]) -> None:
        for step in steps:
            with _logging_errors(step):
                getattr(step, method)(self._worker)


@contextmanager
def _logging_errors(step: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.exception("Celery's bootstep %s raised", step.name)
