"""A scheduler and job queue for Django, coordinated by the project's own database."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .backoff import Exponential, Fixed
    from .clock import Clock
    from .context import JobContext, ScheduleContext, current_context
    from .decorators import JobFunction, cron, interval, job
    from .enqueueing import batch, enqueue, enqueue_many
    from .exceptions import (
        Aborted,
        GiveUp,
        InvalidOption,
        InvalidPayload,
        InvalidSchedule,
        LeaseLost,
        Retry,
        Snooze,
    )
    from .limits import Limit
    from .prepared import Prepared
    from .runtime.observers import Skipped
    from .runtime.relay import Message, Transport
    from .runtime.scheduler import Scheduler
    from .runtime.service import Runtime
    from .runtime.worker import Worker
    from .store.leases import DatabaseLeaseStore, LeaseStore
    from .triggers.cron import CronTrigger

__all__ = [
    "Aborted",
    "Clock",
    "CronTrigger",
    "DatabaseLeaseStore",
    "Exponential",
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
    "backoff": "Exponential Fixed",
    "clock": "Clock",
    "context": "JobContext ScheduleContext current_context",
    "decorators": "JobFunction cron interval job",
    "enqueueing": "batch enqueue enqueue_many",
    "exceptions": "Aborted GiveUp InvalidOption InvalidPayload InvalidSchedule LeaseLost Retry "
    "Snooze",
    "limits": "Limit",
    "prepared": "Prepared",
    "runtime.observers": "Skipped",
    "runtime.relay": "Message Transport",
    "runtime.scheduler": "Scheduler",
    "runtime.service": "Runtime",
    "runtime.worker": "Worker",
    "store.leases": "DatabaseLeaseStore LeaseStore",
    "triggers.cron": "CronTrigger",
}

if not TYPE_CHECKING:
    # Django imports this package before models may be imported, so names load on first use.
    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
