"""Runs the hooks of the classes in ZMSCHED["MIDDLEWARE"], and of ours for django-tenants."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from .. import conf, payloads
from ..common import current, values
from .prepared import Prepared, correlation_id, for_one_job

#: An `around` hook takes the handler's `ctx`, and returns a context manager to run the handler in.
Around = Callable[[Any], AbstractContextManager[Any]]
_NEVER_RUN = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
_FOR_TENANTS = "django_zmsched.contrib.tenants.TenantMiddleware"


@conf.cached
def _instances() -> dict[str, Any]:
    listed = {path: conf.build(path, "MIDDLEWARE") for path in conf.settings().middleware}
    if _has_tenants():
        ours = conf.build(_FOR_TENANTS, "MIDDLEWARE")
        # It goes first, so that the others find the schema set. One that is listed keeps its place.
        if not any(isinstance(each, type(ours)) for each in listed.values()):
            return {_FOR_TENANTS: ours, **listed}
    return listed


def _has_tenants() -> bool:
    alias = getattr(django_settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)
    return apps.is_installed("django_tenants") and hasattr(connections[alias], "set_schema")


@conf.cached
def guards() -> list[Callable[[Any], object]]:
    """Return the checks that may refuse a run. Unlike `around`, they may always make queries."""
    return [each.zmsched_guard for each in _instances().values() if hasattr(each, "zmsched_guard")]


@conf.cached
def tracing_keys() -> frozenset[str]:
    """Return the keys of metadata that only link a job to a trace, as the middleware lists them."""
    return frozenset(k for each in _instances().values() for k in getattr(each, "tracing_keys", ()))


@conf.cached
def hooks() -> tuple[list[Callable[[Prepared], object]], list[Around]]:
    """Return the middleware's `on_enqueue` methods, and its `around` methods, outermost first."""
    instances = _instances()
    for path, each in instances.items():
        if not hasattr(each, "on_enqueue") and not hasattr(each, "around"):
            raise ImproperlyConfigured(
                f"ZMSCHED: MIDDLEWARE {path!r} has neither on_enqueue() nor around()"
            )
        for name in ("on_enqueue", "around"):
            if any(test(getattr(each, name, None)) for test in _NEVER_RUN):
                raise ImproperlyConfigured(
                    f"ZMSCHED: MIDDLEWARE {path!r}: {name}() must not be async def, and a "
                    "generator needs @contextmanager"
                )
    return (
        [each.on_enqueue for each in instances.values() if hasattr(each, "on_enqueue")],
        [each.around for each in instances.values() if hasattr(each, "around")],
    )


def each_outgoing(jobs: Iterable[Prepared], what: str = "each job") -> Iterator[Prepared]:
    """Yield each job through `outgoing`, and raise for anything that `prepare()` did not make."""
    for prepared in jobs:
        if not isinstance(prepared, Prepared):
            raise values.refuse(what, "the result of a job's prepare()", prepared)
        yield outgoing(prepared)


def outgoing(prepared: Prepared) -> Prepared:
    """Give the job an id and any current correlation id, and run the `on_enqueue` middleware."""
    prepared = for_one_job(prepared)
    on_enqueue, inherited = hooks()[0], current.correlation_id()
    if not on_enqueue and inherited is None:
        return prepared
    prepared = replace(prepared, metadata=dict(prepared.metadata))
    prepared.correlation_id = prepared.correlation_id or inherited
    for hook in on_enqueue:
        hook(prepared)
    if on_enqueue:
        payloads.encode(prepared.metadata, "metadata")
        if prepared.correlation_id is not None:
            prepared.correlation_id = correlation_id(prepared.correlation_id, "correlation_id")
    return prepared
