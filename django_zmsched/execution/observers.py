"""Reports failed and skipped runs to the `on_error` and `on_skipped` callbacks.

If a callback is not set, or raises, the run is logged and a Django signal is sent instead.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any

from .. import signals
from ..common import current, values
from ..common.logs import logger
from .context import Context, JobContext


@dataclass(frozen=True)
class Skipped:
    """Says that this replica skipped `count` runs of a schedule, starting at `scheduled_for`."""

    name: str
    scheduled_for: datetime
    reason: str
    count: int = 1


OnError = Callable[[str, datetime, BaseException], object]
OnSkipped = Callable[[Skipped], object]


def log_fields(ctx: Context) -> dict[str, Any]:
    job = ctx if isinstance(ctx, JobContext) else None
    return {
        "task_name": ctx.name,
        "job_id": job and str(job.job_id),
        "dedupe_key": job and job.dedupe_key,
        "correlation_id": ctx.correlation_id,
    }


def describe(ctx: Context) -> str:
    if not isinstance(ctx, JobContext):
        return f"Schedule {ctx.name} for {ctx.scheduled_for.isoformat()}"
    key = f", key {ctx.dedupe_key[:100]!r}" if ctx.dedupe_key else ""
    return (
        f"Job {ctx.name} {ctx.job_id} (attempt {ctx.attempt}{key}, "
        f"correlation id {ctx.correlation_id})"
    )


def log(level: int, ctx: Context, what: str, error: BaseException | None = None) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, "%s %s", describe(ctx), what, exc_info=error, extra=log_fields(ctx))


@dataclass(frozen=True)
class Observers:
    on_error: OnError | None = None
    on_skipped: OnSkipped | None = None

    def __post_init__(self) -> None:
        for name, observer in vars(self).items():
            if observer is not None and (not callable(observer) or iscoroutinefunction(observer)):
                raise values.refuse(name, "a function, and not async def", observer)

    def failed(self, ctx: Context, error: BaseException, sequel: str = "") -> None:
        instant = (ctx.scheduled_for or ctx.due_at) if isinstance(ctx, JobContext) else None
        instant = instant or ctx.scheduled_for
        previous = current.context.set(ctx)  # `on_error` may call `current_context()`.
        if not _call_observer(self.on_error, ctx.name, instant, error):
            log(logging.ERROR, ctx, f"failed{sequel}", error)
            job_id = ctx.job_id if isinstance(ctx, JobContext) else None
            run = {"name": ctx.name, "scheduled_for": instant, "job_id": job_id}
            _send(signals.task_failed, error=error, **run)
        current.context.reset(previous)

    def skipped(self, skipped: Skipped) -> None:
        if _call_observer(self.on_skipped, skipped):
            return
        quiet = {"lease-not-held": logging.DEBUG, "paused": logging.INFO}
        logger.log(
            quiet.get(skipped.reason, logging.WARNING),
            "Schedule %s skipped %s%s: %s",
            skipped.name,
            skipped.scheduled_for.isoformat(),
            f" and {skipped.count - 1:,} more" if skipped.count > 1 else "",
            skipped.reason,
            extra={"task_name": skipped.name},
        )
        _send(signals.task_skipped, skipped=skipped, **vars(skipped))


def _call_observer(observer: Callable[..., object] | None, *args: object) -> bool:
    """Call the observer, if there is one. Returns whether it was called and did not raise."""
    if observer is None:
        return False
    try:
        observer(*args)
    except BaseException:
        logger.exception("An observer raised")
        return False
    return True


def _send(signal: Any, **arguments: object) -> None:
    _call_observer(lambda: signal.send_robust(sender=None, **arguments))
