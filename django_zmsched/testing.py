"""Helpers for your own tests."""

import threading
from datetime import UTC, datetime
from typing import Any, Self

from . import clock
from .common import values
from .declare import djangotasks
from .declare.jobspec import spec_of
from .execution.observers import Observers, OnError
from .models import Job
from .runtime import draining
from .store import db

__all__ = ["FakeClock", "drain", "enqueued"]


class FakeClock:
    """A clock that moves only when told to. In its `with` block, it is the database's time too."""

    def __init__(self, now: datetime | None = None) -> None:
        self._now = datetime.now(UTC) if now is None else values.instant(now, "now")

    def now(self) -> datetime:
        return self._now

    def advance(self, duration: values.Duration) -> None:
        self._now += values.span(duration, "duration")

    def wait(self, seconds: float, wake: threading.Event) -> None:
        wake.wait(0.002)  # Return soon, so that the caller notices any `advance()`.

    def __enter__(self) -> Self:
        clock.entered.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        clock.entered.remove(self)


def drain(*, on_error: OnError | None = None) -> int:
    """Run due jobs, and those that they enqueue, in this thread. Returns how many ran."""
    return draining.drain(Observers(on_error))


def enqueued(job: Any = None) -> list[Job]:
    """Return stored jobs in any state, oldest first. `job` narrows it to a job, task or name."""
    job = djangotasks.job_of(job) if djangotasks.function_of(job) else job
    jobs = db.rows(Job).order_by("id")
    if job is not None:
        jobs = jobs.filter(name__in=[job] if isinstance(job, str) else spec_of(job).names)
    return list(jobs)
