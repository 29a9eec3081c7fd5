"""Reports errors to Sentry, tagged with the job's name and id.

It also reports the runs of schedules to Sentry's cron monitors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from .. import signals
from ..common import extras
from ..declare.prepared import Prepared
from ..execution.context import Context, JobContext, current_context
from ..execution.expecting import is_failure
from . import sentry_privacy

with extras.required("sentry", "SentryMiddleware"):
    import sentry_sdk

    from . import sentry_monitors

__all__ = ["SentryMiddleware"]

#: The key in a job's metadata for the trace headers that link its run to its enqueue.
_CARRIER = "sentry"
_REPORTED = "_zmsched_reported"


class SentryMiddleware:
    """Reports errors and schedule runs to Sentry.

    Add it to ZMSCHED["MIDDLEWARE"], and call `sentry_sdk.init()` as usual.
    """

    tracing_keys = (_CARRIER,)

    def __init__(self) -> None:
        _install()

    def on_enqueue(self, prepared: Prepared) -> None:
        # Pass the current trace on, except to a scheduled job, to which that trace is unrelated.
        if not prepared.options.scheduled_for and (parent := sentry_sdk.get_traceparent()):
            baggage = sentry_sdk.get_baggage() or ""
            prepared.metadata[_CARRIER] = {"sentry-trace": parent, "baggage": baggage}

    @contextmanager
    def around(self, ctx: Context) -> Iterator[None]:
        carrier = ctx.metadata.get(_CARRIER) if isinstance(ctx, JobContext) else None
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            sentry_sdk.continue_trace(carrier if isinstance(carrier, dict) else {})
            # Open a span, or each of the handler's queries would be a trace of its own.
            with sentry_sdk.start_span(name=ctx.name), sentry_monitors.checked_in(ctx):
                try:
                    yield
                except BaseException as error:
                    # Report here, where the breadcrumbs are. Timeouts were reported already.
                    if is_failure(ctx, error) and not ctx.signal.aborted:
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
    """Tag a Sentry event with the running job or schedule, or drop it if it is a repeat.

    This is a global event processor, since we also log errors while no handler is running.
    """
    if not sentry_privacy.is_about_a_run(event):
        return event
    if (error := (hint.get("exc_info") or [None] * 2)[1]) is not None:
        if _REPORTED in vars(error):
            return None
        vars(error)[_REPORTED] = True
    if (ctx := current_context()) and event.get("type") is None:
        tags = {"zmsched.name": ctx.name, "zmsched.correlation_id": ctx.correlation_id}
        if isinstance(ctx, JobContext):
            tags |= {"zmsched.job_id": str(ctx.job_id), "zmsched.attempt": str(ctx.attempt)}
        event["tags"] = {**event.get("tags", {}), **tags}
        event["transaction"] = ctx.name
    return event
