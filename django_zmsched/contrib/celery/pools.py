"""Reads from the app's settings what kind of worker would have run its tasks."""

import os
from typing import Any

from celery import Celery

from ...declare.adapters import WorkerPool
from . import options

#: The kinds of Celery worker pool. We recognise one by the start of its name or module name.
_KINDS = ("prefork", "processes", "solo", "thread", "gevent", "eventlet")


def kind(app: Celery) -> str | None:
    """Return the kind of worker pool that the app is set to use, or None for a custom one."""
    pool = app.conf.worker_pool or "prefork"
    path = (pool if isinstance(pool, str) else pool.__module__).strip().lower()
    name = path.removeprefix("celery.concurrency.")
    return next((each for each in _KINDS if name.startswith(each)), None)


def uses_processes(app: Celery) -> bool:
    return kind(app) not in ("thread", "gevent", "eventlet")


def may_wait_for_results(app: Celery) -> bool:
    return kind(app) in ("gevent", "eventlet")


def count(value: Any) -> int | None:
    """Read a positive int from a setting, which may be a string. Return None if there is none."""
    try:
        return max(int(value), 0) or None
    except (TypeError, ValueError):
        return None


def of_app(app: Celery) -> WorkerPool:
    conf, is_solo = app.conf, kind(app) == "solo"
    replaces_children = uses_processes(app) and not is_solo
    queues = [getattr(each, "name", each) for each in conf.task_queues or [conf.task_default_queue]]
    return WorkerPool(
        size=1 if is_solo else count(conf.worker_concurrency) or os.cpu_count() or 2,
        jobs_per_child=count(conf.worker_max_tasks_per_child) if replaces_children else None,
        kilobytes_per_child=count(conf.worker_max_memory_per_child) if replaces_children else None,
        library="Celery",
        usual_queues=frozenset(options.our_queue(app, each) for each in queues),
    )


def isolation(app: Celery) -> dict[str, bool]:
    """Return the job option `isolated=True` if Celery would run tasks in child processes.

    Otherwise return no option, so that the ZMSCHED settings decide.
    """
    return {"isolated": True} if uses_processes(app) else {}
