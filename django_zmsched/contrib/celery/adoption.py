"""`adopt(app)`. What needs models is imported late, as Django may not be set up."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from celery import Celery, signals

from ... import clock, conf
from ...common import values
from ...declare import sources
from ...signals import job_finished
from . import internals, relay, worker_signals

#: Celery's own tasks, which canvas needs.
BUILT_IN = "celery."


@dataclass
class Adoption:
    app: Celery
    #: None for all tasks.
    patterns: Sequence[str] | None
    beat: bool
    #: By name, what `tasks.job_of` has made.
    jobs: dict[str, Any] = field(default_factory=dict)

    def takes(self, name: str) -> bool:
        if name == relay.TASK or self.patterns is None:
            return name != relay.TASK
        if name.startswith(BUILT_IN) and self.keeps_results:
            return True
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)

    @property
    def keeps_results(self) -> bool:
        """Whether we stand in for a result backend."""
        return hasattr(self.app.backend, "adoption")

    @property
    def has_broker(self) -> bool:
        return self.patterns is not None or relay.TASK in self.app.tasks


#: By app, the newest last.
adoptions: dict[Celery, Adoption] = {}


def adopt(app: Celery, tasks: Sequence[str] | None = None, *, beat: bool = True) -> None:
    """Store the app's messages as jobs, for `runscheduler` to run. `tasks` are globs over names."""
    if not isinstance(app, Celery):
        raise values.refuse("app", "a Celery app", app)
    patterns = None if tasks is None else values.names(tasks, "tasks")
    beat = values.flag(beat, "beat")
    if adoption := adoptions.pop(app, None):
        adoption.patterns, adoption.beat = patterns, beat
        adoption.jobs.clear()
    else:
        _take_over(adoption := Adoption(app, patterns, beat))
    adoptions[app] = adoption
    if _SOURCE not in sources.installed:
        sources.installed.append(_SOURCE)
        job_finished.connect(_note_end)
        signals.beat_init.connect(_keep_beat_off)
    conf.forget()


def _take_over(adoption: Adoption) -> None:
    app = adoption.app

    def send(*args: Any, **options: Any) -> Any:
        from . import sending

        return sending.send(adoption, *args, **options)

    def backend() -> Any:
        from .results import JobBackend

        return JobBackend(app, adoption=adoption)

    internals.wrap_sender(app, send)
    internals.default_backend(app, backend)
    app.control_cls = f"{__package__}.control:JobControl"
    vars(app).pop("control", None)
    app.now = partial(_now, app, app.now)


def _now(app: Celery, real: Callable[[], datetime]) -> datetime:
    """So that a countdown counts from a test's `FakeClock`."""
    given = clock.current()
    return real() if given is clock.SYSTEM else given.now().astimezone(app.timezone)


def _note_end(state: str, **job: Any) -> None:
    if state != "done":
        from . import endings

        endings.note(job["job_id"], job["name"], job["reason"])


def _keep_beat_off(sender: Any, **signal: object) -> None:
    """A beat that still runs, for the entries that we cannot take, must not fire the others."""
    if (adoption := adoptions.get(sender.app)) and adoption.beat:
        from . import beat

        internals.skip_in_beat(sender, beat.entries(adoption, []).__contains__)


class _Source:
    def declarations(self, warnings: list[str]) -> Iterable[object]:
        from . import discovery

        return discovery.jobs(list(adoptions.values()), warnings)

    def worker_starts(self, *, isolated: bool) -> None:
        worker_signals.start(list(adoptions), isolated=isolated)

    def worker_stops(self, *, isolated: bool) -> None:
        worker_signals.stop(list(adoptions), isolated=isolated)


_SOURCE = _Source()
