"""A scheduler and job queue for Django, coordinated by the project's own database."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .clock import Clock
    from .declare.backoff import Exponential, Fixed
    from .declare.decorators import cron, interval
    from .declare.limits import Limit
    from .declare.prepared import Prepared
    from .enqueueing.api import batch, enqueue, enqueue_many
    from .enqueueing.functions import JobFunction, job
    from .exceptions import (
        Aborted,
        Failed,
        GiveUp,
        InvalidOption,
        InvalidPayload,
        InvalidSchedule,
        LeaseLost,
        Retry,
        Snooze,
    )
    from .execution.context import JobContext, ScheduleContext, current_context
    from .execution.observers import Skipped
    from .runtime.api import Runtime, Scheduler, Worker
    from .runtime.worker.publisher import Message, Transport
    from .store.schedules.leases import DatabaseLeaseStore, LeaseStore
    from .triggers.cron import CronTrigger

__all__ = [
    "Aborted",
    "Clock",
    "CronTrigger",
    "DatabaseLeaseStore",
    "Exponential",
    "Failed",
    "Fixed",
    "GiveUp",
    "InvalidOption",
    "InvalidPayload",
    "InvalidSchedule",
    "JobContext",
    "JobFunction",
    "LeaseLost",
    "LeaseStore",
    "Limit",
    "Message",
    "Prepared",
    "Retry",
    "Runtime",
    "ScheduleContext",
    "Scheduler",
    "Skipped",
    "Snooze",
    "Transport",
    "Worker",
    "batch",
    "cron",
    "current_context",
    "enqueue",
    "enqueue_many",
    "interval",
    "job",
]

_HOMES = {
    "clock": "Clock",
    "declare.backoff": "Exponential Fixed",
    "declare.decorators": "cron interval",
    "declare.limits": "Limit",
    "declare.prepared": "Prepared",
    "enqueueing.api": "batch enqueue enqueue_many",
    "enqueueing.functions": "JobFunction job",
    "exceptions": "Aborted Failed GiveUp InvalidOption InvalidPayload InvalidSchedule LeaseLost "
    "Retry Snooze",
    "execution.context": "JobContext ScheduleContext current_context",
    "execution.observers": "Skipped",
    "runtime.api": "Runtime Scheduler Worker",
    "runtime.worker.publisher": "Message Transport",
    "store.schedules.leases": "DatabaseLeaseStore LeaseStore",
    "triggers.cron": "CronTrigger",
}

if not TYPE_CHECKING:
    # Django imports this package before models may be imported, so names load on first use.
    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
