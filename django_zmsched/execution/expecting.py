"""Tells which errors a job retries, and which it expects because its `throws` lists them.

This module imports no models, so it is safe to import from settings.py.
"""

from __future__ import annotations

import asyncio
from functools import partial
from typing import TYPE_CHECKING

from django.db import InterfaceError, OperationalError

from ..exceptions import GiveUp, Retry, Snooze
from . import errors
from .context import Context, JobContext, execution_of

if TYPE_CHECKING:
    from .jobs import JobExecution


def gravest(job: JobExecution, raised: BaseException) -> BaseException:
    return errors.gravest(raised, partial(is_retried, job), job.spec.throws)


def is_thrown(job: JobExecution, raised: BaseException) -> bool:
    """Whether the job's `throws` lists this error. Errors that this library caused never count."""
    if not job.spec.throws or job.payload_unfit or job.signal.aborted:
        return False
    error = gravest(job, raised)
    if job.workflow and error is job.workflow.halted_with:
        return False
    ours = errors.asks_to_run_again(error) or _broke_under_us(job, error)
    return errors.is_listed(error, job.spec.throws) and not ours


def _broke_under_us(job: JobExecution, error: BaseException) -> bool:
    """Whether this is a connection error that may come from our own writes, not the handler's."""
    in_ours = job.atomic or job.marker_sent or job.workflow
    return bool(in_ours) and isinstance(error, OperationalError | InterfaceError)


def is_retried(job: JobExecution, error: BaseException) -> bool:
    if isinstance(error, GiveUp):
        return False
    if _broke_under_us(job, error):
        return True
    # A CancelledError here came from a task that the handler awaited, so treat it as an Exception.
    kind = Exception if isinstance(error, asyncio.CancelledError) else type(error)
    retry_on = job.spec.retry_on
    return issubclass(kind, (Retry, Snooze, *retry_on)) or isinstance(error, retry_on)


def expects(ctx: Context, error: BaseException) -> bool:
    """Whether the handler of this context is a job that lists the error in `throws`."""
    return isinstance(ctx, JobContext) and is_thrown(execution_of(ctx), error)


def is_failure(ctx: Context, error: BaseException) -> bool:
    return not (expects(ctx, error) or errors.asks_to_run_again(error))
