"""Runs due jobs in the calling thread, for the test helper `drain()` and the EAGER setting."""

import threading
from collections.abc import Collection

from ..common import current
from ..declare import registry
from ..declare.jobspec import DeclaredJob
from ..execution.observers import Observers
from ..models import Job
from ..models.jobs import UNFINISHED
from ..store import db
from .worker.service import WorkerService

#: Under EAGER, a job that another job enqueues runs nested inside it, up to this depth. Deeper ones
#: run one after another.
_DEEPEST = 8
_nesting = threading.local()


def drain(observers: Observers, only: Collection[str] | None = None) -> int:
    ran, served = 0, None
    while served is None or _waiting_outsiders() - served:
        served = _waiting_outsiders()
        # Discover the jobs again, since a test may have mocked one during the first discovery.
        tasks = registry.load(registry.discover([*registry.project(), *served]))
        if only is not None:
            wanted = {tasks.jobs.get(name) for name in only}
            tasks.jobs = {name: spec for name, spec in tasks.jobs.items() if spec in wanted}
        ran += WorkerService(tasks, observers).run_inline()
    return ran


def _waiting_outsiders() -> set[DeclaredJob]:
    """Return the declared jobs that this process has enqueued, but autodiscovery does not find.

    An example is a job declared in a test. Only jobs that have unfinished rows are returned, since
    those left over from earlier tests might clash with them.
    """
    names = registry.outsiders.keys() - registry.project().jobs.keys()
    waiting = db.rows(Job).filter(state__in=UNFINISHED, name__in=names)
    return {registry.outsiders[name] for name in waiting.values_list("name", flat=True).distinct()}


def run_eagerly(names: Collection[str]) -> None:
    """Run the jobs that are due now, for the EAGER setting.

    When called from inside a handler, run only the jobs in `names`, so that unrelated jobs do not
    run inside that handler's transaction.
    """
    if (depth := _nesting.__dict__.get("depth", 0)) < _DEEPEST:
        _nesting.depth = depth + 1
        try:
            drain(Observers(), names if current.context.get() else None)
        finally:
            _nesting.depth = depth
