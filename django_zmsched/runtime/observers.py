"""Reports failures and skips. An observer that raises harms nothing and hides nothing."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any

from .. import signals, values
from ..context import Context, JobContext, active
from ..store.lifecycle import Failure
from ..values import UNSTORABLE

logger = logging.getLogger("django_zmsched")

MAX_TRACEBACK = 8000


@dataclass(frozen=True)
class Skipped:
    """`count` instants did not run here, of which `scheduled_for` is the first."""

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


def failure(error: BaseException) -> Failure:
    """An error as text that any database takes, whatever the handler put in it."""
    kind = type(error).__qualname__
    try:
        text = "".join(traceback.format_exception(error))
    except BaseException:
        text = f"{kind}: (its traceback cannot be shown)"
    if len(text) > MAX_TRACEBACK:
        text = f"{text[: MAX_TRACEBACK // 2]}\n[...]\n{text[-MAX_TRACEBACK // 2 :]}"
    path = f"{type(error).__module__}.{kind}"
    return Failure(*(UNSTORABLE.sub("\ufffd", each) for each in (kind[:200], text, path[:400])))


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
        previous = active.set(ctx)  # So that an observer can ask current_context() which run.
        if not _observed(self.on_error, ctx.name, instant, error):
            log(logging.ERROR, ctx, f"failed{sequel}", error)
            _send(signals.task_failed, name=ctx.name, scheduled_for=instant, error=error)
        active.reset(previous)

    def skipped(self, skipped: Skipped) -> None:
        if _observed(self.on_skipped, skipped):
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


def _observed(observer: Callable[..., object] | None, *args: object) -> bool:
    if observer is None:
        return False
    try:
        observer(*args)
    except BaseException:
        logger.exception("The observer %r raised", observer)
        return False
    return True


def _send(signal: Any, **arguments: object) -> None:
    _observed(lambda: signal.send_robust(sender=None, **arguments))
