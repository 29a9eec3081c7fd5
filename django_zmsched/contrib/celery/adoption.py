"""Defines `adopt(app)`. Modules that need models are imported late, as Django may not be set up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from celery import Celery, signals

from ... import conf
from ...common import values
from ...declare import adapters
from ...signals import job_finished
from . import internals, relay, takeover
from .worker_signals import WorkerHooks

#: The name prefix of Celery's built-in tasks, which chords, groups and the like rely on.
BUILT_IN = "celery."


@dataclass
class Adoption:
    app: Celery
    #: Globs over the names of the tasks to adopt, or None for all tasks.
    patterns: Sequence[str] | None
    beat: bool
    immediate: Sequence[str]
    #: Caches, by name, the jobs that have been made for the app's tasks.
    jobs: dict[str, Any] = field(default_factory=dict)

    def takes(self, name: str) -> bool:
        if name == relay.TASK:
            return False
        if self.patterns is None or (name.startswith(BUILT_IN) and self.keeps_results):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)

    @property
    def keeps_results(self) -> bool:
        """Whether our job rows keep the results, as they do if the app has no result backend."""
        return hasattr(self.app.backend, "adoption")

    @property
    def has_broker(self) -> bool:
        return self.patterns is not None or relay.TASK in self.app.tasks


#: Maps each adopted app to its adoption, the most recently adopted last.
adoptions: dict[Celery, Adoption] = {}


def adopt(
    app: Celery,
    tasks: Sequence[str] | None = None,
    *,
    beat: bool = True,
    immediate: Sequence[str] = (),
) -> None:
    """Store the app's messages as jobs, for `runscheduler` to run.

    `tasks` and `immediate` are globs of task names. `tasks` chooses which tasks to adopt. A task
    that matches `immediate` is enqueued even if the caller's transaction rolls back.
    """
    if not isinstance(app, Celery):
        raise values.refuse("app", "a Celery app", app)
    patterns = None if tasks is None else values.names(tasks, "tasks")
    beat, immediate = values.flag(beat, "beat"), values.names(immediate, "immediate")
    if adoption := adoptions.pop(app, None):
        adoption.patterns, adoption.beat, adoption.immediate = patterns, beat, immediate
        adoption.jobs.clear()
    else:
        takeover.install(adoption := Adoption(app, patterns, beat, immediate))
    adoptions[app] = adoption
    if _LIBRARY not in adapters.libraries:
        adapters.libraries.append(_LIBRARY)
        job_finished.connect(_note_end)
        signals.beat_init.connect(_keep_beat_off)
    conf.forget()


def _note_end(state: str, **job: Any) -> None:
    if state != "done":
        from . import endings

        endings.note(job["job_id"], job["name"], state, job["reason"])


def _keep_beat_off(sender: Any, **signal: object) -> None:
    """If Celery beat is still running, stop it from firing the entries that we now fire."""
    if (adoption := adoptions.get(sender.app)) and adoption.beat:
        from . import beat

        internals.skip_in_beat(sender, beat.entries(adoption, []).__contains__)


class _Library:
    _hooks: WorkerHooks | None = None

    def declarations(self, warnings: list[str], *, thorough: bool) -> Iterable[object]:
        from . import discovery

        if thorough and adoptions:
            warnings += discovery.import_what_checks_do()
        return discovery.jobs(list(adoptions.values()), warnings)

    def worker_initializes(self, *, isolated: bool) -> None:
        for app in list(adoptions)[-1:]:  # Only the newest app, so that each signal is sent once.
            self._initialize(app, is_child=isolated)
            adoptions[app].jobs.clear()  # Rebuild the jobs, in case settings changed.
            conf.forget()

    def worker_starts(self) -> None:
        for app in list(adoptions)[-1:]:
            hooks = self._hooks or self._initialize(app, is_child=False)
            hooks.start()

    def _initialize(self, app: Celery, *, is_child: bool) -> WorkerHooks:
        self._hooks = WorkerHooks(app, is_child=is_child)
        self._hooks.initialize()
        return self._hooks

    def worker_winds_down(self) -> None:
        if self._hooks:
            self._hooks.wind_down()

    def worker_stops(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks:
            hooks.stop()


_LIBRARY = _Library()
