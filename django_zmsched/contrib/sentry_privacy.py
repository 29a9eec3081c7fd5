"""Keeps jobs' arguments and results out of Sentry's events, in every project that uses Sentry."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import dropwhile
from typing import Any

from ..common import current


@cache
def install() -> None:
    """Filter all events, also those of a client that is initialised later."""
    from sentry_sdk.scope import add_global_event_processor

    add_global_event_processor(_without_job_data)


def is_about_a_run(event: Any) -> bool:
    return current.context.get() is not None or event.get("logger") == "django_zmsched"


def _without_job_data(event: Any, hint: object) -> Any:
    # Drop our own queries from every event, since their parameters hold arguments and results.
    if crumbs := _values(event, "breadcrumbs"):
        event["breadcrumbs"]["values"] = [each for each in crumbs if not _is_our_query(each)]
    for trace in [*_values(event, "exception"), *_values(event, "threads")]:
        frames = (trace.get("stacktrace") or {}).get("frames", ())
        # Outside a run, as when an enqueue fails, the caller's frames keep their local variables.
        for frame in frames if is_about_a_run(event) else dropwhile(_is_foreign, frames):
            frame.pop("vars", None)
    return event


def _is_our_query(crumb: dict[str, Any]) -> bool:
    return crumb.get("category") == "query" and "django_zmsched_" in str(crumb.get("message"))


def _is_foreign(frame: dict[str, Any]) -> bool:
    # The middleware of correlation ids is around every view, and never has a job's data.
    module = frame.get("module") or ""
    return not module.startswith("django_zmsched.") or module.endswith(".contrib.correlation")


def _values(event: Any, section: str) -> Any:
    return (event.get(section) or {}).get("values", ())


@contextmanager
def around_celery_task() -> Iterator[None]:
    """Within the block, drop the arguments that Sentry's integration for Celery adds to events."""
    # Releases of the SDK before 2.0 have no such scopes.
    if new_scope := getattr(sys.modules.get("sentry_sdk"), "new_scope", None):
        # That integration adds them after the global filters, and before those of this scope.
        with new_scope() as scope:
            scope.add_event_processor(_without_task_arguments)
            yield
    else:
        yield


def _without_task_arguments(event: Any, hint: object) -> Any:
    task = event.get("extra", {}).get("celery-job", {})
    task.pop("args", None)
    task.pop("kwargs", None)
    return event
