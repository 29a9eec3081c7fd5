"""Carries one trace from a request or a schedule's firing, through the enqueue, to each attempt."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..common import extras
from ..declare.prepared import Prepared
from ..execution.context import Context, JobContext
from ..execution.expecting import is_failure

with extras.required("opentelemetry", "OpenTelemetryMiddleware"):
    from opentelemetry import context, propagate, trace
    from opentelemetry.trace import SpanKind, StatusCode

__all__ = ["OpenTelemetryMiddleware"]

#: The key in a job's metadata for the trace headers that link its run to its enqueue.
_CARRIER = "opentelemetry"


class OpenTelemetryMiddleware:
    """Traces jobs with the global tracer provider and propagator. Add it to our MIDDLEWARE."""

    tracing_keys = (_CARRIER,)

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("django_zmsched")

    def on_enqueue(self, prepared: Prepared) -> None:
        attributes = _attributes(
            prepared.name,
            {
                "messaging.operation.name": "enqueue",
                "messaging.operation.type": "send",
                "messaging.destination.name": prepared.queue,
                "messaging.message.conversation_id": prepared.correlation_id,
                "zmsched.schedule": prepared.options.schedule,
            },
        )
        carrier: dict[str, str] = {}
        with self._tracer.start_as_current_span(
            f"enqueue {prepared.name}", kind=SpanKind.PRODUCER, attributes=attributes
        ):
            propagate.inject(carrier)
        if carrier:
            prepared.metadata[_CARRIER] = carrier

    @contextmanager
    def around(self, ctx: Context) -> Iterator[None]:
        job = ctx if isinstance(ctx, JobContext) else None
        attributes = _attributes(
            ctx.name,
            {
                "messaging.operation.name": job and "run",
                "messaging.operation.type": job and "process",
                "messaging.message.id": job and str(job.job_id),
                "messaging.message.conversation_id": ctx.correlation_id,
                "zmsched.attempt": job and job.attempt,
                "zmsched.scheduled_for": ctx.scheduled_for and ctx.scheduled_for.isoformat(),
            },
        )
        carrier = job and job.metadata.get(_CARRIER)
        # Attach the context, rather than only name it as the parent, so that baggage reaches the
        # handler too. With no propagator at all, `extract` returns None.
        extracted = propagate.extract(carrier if isinstance(carrier, dict) else {})
        previous = context.attach(extracted or context.Context())
        try:
            with self._tracer.start_as_current_span(
                f"run {ctx.name}",
                kind=SpanKind.CONSUMER if job else SpanKind.INTERNAL,
                attributes=attributes,
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    yield
                except BaseException as error:
                    _describe(span, ctx, error)
                    raise
        finally:
            context.detach(previous)


def _attributes(name: str, others: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in others.items() if value is not None}
    return {"messaging.system": "zmsched", "zmsched.name": name, **given}


def _describe(span: trace.Span, ctx: Context, error: BaseException) -> None:
    if ctx.signal.reason:
        span.set_attribute("zmsched.aborted", ctx.signal.reason)
    if is_failure(ctx, error) and ctx.signal.reason not in ("cancelled", "shutdown"):
        span.record_exception(error)
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR)
