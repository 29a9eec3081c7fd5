"""Runs the app's own worker bootsteps, where they need no more of a worker than its timer."""

from typing import Any

from celery import Celery, bootsteps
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


class Steps:
    """The steps of one worker. It keeps them alive, since signals hold their receivers weakly."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._blueprint = bootsteps.Blueprint([*filter(can_run, worker.app.steps["worker"])])
        self._made: list[object] = []

    def make(self) -> None:
        """Construct each step, in a child. A forked one would have inherited what that does."""
        for step in self._blueprint.claim_steps().values():
            try:
                self._made.append(step(self._worker))
            except Exception:
                logger.exception("Celery's bootstep %s raised", step.name)

    def start(self) -> None:
        self._blueprint.apply(self._worker).start(self._worker)

    def stop(self) -> None:
        self._blueprint.stop(self._worker)
        if self._worker.timer is not None:
            self._worker.timer.stop()
