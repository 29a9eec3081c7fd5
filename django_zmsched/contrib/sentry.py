"""Errors with the job's name and id, and cron check-ins for cluster schedules."""

import hashlib
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from .. import signals
from ..common import extras
from ..declare import registry
from ..declare.prepared import Prepared
from ..declare.schedulespec import CLUSTER, ScheduleSpec
from ..exceptions import Retry, Snooze
from ..execution.context import Context, JobContext, current_context, execution_of
from ..triggers import dialect

with extras.required("sentry", "SentryMiddleware"):
    import sentry_sdk
    from sentry_sdk.crons import capture_checkin

__all__ = ["SentryMiddleware"]

#: Where a job's metadata holds the trace's headers.
_CARRIER = "sentry"
_REPORTED = "_zmsched_reported"
_LONGEST_SLUG = 50


class SentryMiddleware:
    """For ZMSCHED["MIDDLEWARE"]. The project calls `sentry_sdk.init()` as usual."""

    def __init__(self) -> None:
        _install()

    def on_enqueue(self, prepared: Prepared) -> None:
        # A firing is no part of whatever trace the scheduler's thread was born with.
        if "scheduled_for" not in prepared.options and (parent := sentry_sdk.get_traceparent()):
            baggage = sentry_sdk.get_baggage() or ""
            prepared.metadata[_CARRIER] = {"sentry-trace": parent, "baggage": baggage}

    @contextmanager
    def around(self, ctx: Context) -> Iterator[None]:
        carrier = ctx.metadata.get(_CARRIER) if isinstance(ctx, JobContext) else None
        schedule = _schedule_of(ctx)
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            sentry_sdk.continue_trace(carrier if isinstance(carrier, dict) else {})
            with _checked_in(schedule) if schedule else nullcontext():
                try:
                    yield
                except BaseException as error:
                    # Here, for the run's breadcrumbs. A timeout was reported when it struck.
                    if not isinstance(error, Retry | Snooze) and not ctx.signal.aborted:
                        _report(error)
                    raise


@cache
def _install() -> None:
    sentry_sdk.get_global_scope().add_event_processor(_process)
    signals.task_failed.connect(_report)


def _report(error: BaseException, **signal: object) -> None:
    if _REPORTED not in vars(error):
        sentry_sdk.capture_exception(error)


def _process(event: Any, hint: dict[str, Any]) -> Any:
    """Global, since the logging integration makes events of our failures outside `around`."""
    ctx = current_context()
    if ctx is None and event.get("logger") != "django_zmsched":
        return event
    if (error := (hint.get("exc_info") or [None] * 2)[1]) is not None:
        if _REPORTED in vars(error):
            return None
        vars(error)[_REPORTED] = True
    # The arguments and the result are among the locals of our frames and of the handler's.
    for trace in [*_values(event, "exception"), *_values(event, "threads")]:
        for frame in (trace.get("stacktrace") or {}).get("frames", ()):
            frame.pop("vars", None)
    if ctx and event.get("type") is None:
        tags = {"zmsched.name": ctx.name, "zmsched.correlation_id": ctx.correlation_id}
        if isinstance(ctx, JobContext):
            tags |= {"zmsched.job_id": str(ctx.job_id), "zmsched.attempt": str(ctx.attempt)}
        event["tags"] = {**event.get("tags", {}), **tags}
        event["transaction"] = ctx.name
    return event


def _values(event: Any, section: str) -> Any:
    return (event.get(section) or {}).get("values", ())


def _schedule_of(ctx: Context) -> ScheduleSpec | None:
    name = (
        execution_of(ctx).options.get("schedule", "") if isinstance(ctx, JobContext) else ctx.name
    )
    spec = registry.project().schedules.get(name)
    return spec if spec and spec.runs == CLUSTER else None


@contextmanager
def _checked_in(spec: ScheduleSpec) -> Iterator[None]:
    slug, config, began, status = _slug(spec.name), _monitor(spec), time.monotonic(), "error"
    id = capture_checkin(slug, status="in_progress", monitor_config=config)
    try:
        yield
        status = "ok"
    except Snooze:
        status = "ok"
        raise
    finally:
        capture_checkin(slug, id, status, time.monotonic() - began, config)


def _slug(name: str) -> str:
    slug = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")
    if len(slug) <= _LONGEST_SLUG and name.isascii() and re.search("[a-z]", slug):
        return slug
    # The end of a dotted path says most, and the digest keeps apart what was cut off.
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{slug[9 - _LONGEST_SLUG :].lstrip('-') or 'schedule'}-{digest}"


def _monitor(spec: ScheduleSpec) -> Any:
    definition, timeout = spec.definition, spec.job.timeout if spec.job else spec.timeout
    margin = (definition.tolerance + definition.jitter).total_seconds()
    schedule: dict[str, Any]
    if definition.every:
        every = _minutes(definition.every.total_seconds())
        schedule = {"type": "interval", "value": every, "unit": "minute"}
        margin += timeout or 0  # Our interval starts when a run ends.
    else:
        _, *fields = dialect.parse(definition.cron).fields  # Sentry has no seconds.
        # Nor does it take Sunday for the end of a range.
        fields[-1] = re.sub(r"(?<!sun)(?<!0)-(sun|0)\b", "-7", fields[-1])
        schedule = {"type": "crontab", "value": " ".join(fields)}
    return {
        "schedule": schedule,
        "timezone": definition.time_zone,
        "checkin_margin": _minutes(margin),
        **({"max_runtime": _minutes(timeout)} if timeout else {}),
    }


def _minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)
