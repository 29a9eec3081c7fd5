"""Tracks the running handler, the current correlation id, and who is making changes to jobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class HandlerContext(Protocol):
    """The part of a `JobContext` or a `ScheduleContext` that lower layers need."""

    @property
    def correlation_id(self) -> str: ...


context: ContextVar[HandlerContext | None] = ContextVar("zmsched_context", default=None)
#: The correlation id that `contrib.correlation.correlate()` has set.
correlation: ContextVar[str | None] = ContextVar("zmsched_correlation", default=None)
#: Who is changing jobs: `code`, `command`, or `user:` and the name of the admin's user.
actor: ContextVar[str] = ContextVar("zmsched_actor", default="code")


def correlation_id() -> str | None:
    ctx = context.get()
    return correlation.get() or (ctx.correlation_id if ctx else None)


@contextmanager
def acting_as(who: str) -> Iterator[None]:
    previous = actor.set(who)
    try:
        yield
    finally:
        actor.reset(previous)
