"""A scheduler and job queue for Django, coordinated by the project's own database."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `as` tells a type checker that the name is exported.
    from .clock import Clock as Clock
    from .declare.backoff import Exponential as Exponential
    from .declare.backoff import Fixed as Fixed
    from .declare.decorators import cron as cron
    from .declare.decorators import interval as interval
    from .declare.decorators import rrule as rrule
    from .declare.prepared import Prepared as Prepared
    from .enqueueing.api import abatch as abatch
    from .enqueueing.api import aenqueue_many as aenqueue_many
    from .enqueueing.api import batch as batch
    from .enqueueing.api import enqueue as enqueue
    from .enqueueing.api import enqueue_many as enqueue_many
    from .enqueueing.functions import JobFunction as JobFunction
    from .enqueueing.functions import bulk_job as bulk_job
    from .enqueueing.functions import job as job
    from .enqueueing.limits import Limit as Limit
    from .exceptions import Aborted as Aborted
    from .exceptions import Failed as Failed
    from .exceptions import GiveUp as GiveUp
    from .exceptions import InvalidOption as InvalidOption
    from .exceptions import InvalidPayload as InvalidPayload
    from .exceptions import InvalidSchedule as InvalidSchedule
    from .exceptions import LeaseLost as LeaseLost
    from .exceptions import Retry as Retry
    from .exceptions import Snooze as Snooze
    from .execution.context import JobContext as JobContext
    from .execution.context import ScheduleContext as ScheduleContext
    from .execution.context import current_context as current_context
    from .execution.observers import Skipped as Skipped
    from .runtime.api import Runtime as Runtime
    from .runtime.api import Scheduler as Scheduler
    from .runtime.api import Worker as Worker
    from .runtime.worker.publisher import Message as Message
    from .runtime.worker.publisher import Transport as Transport
    from .store.schedules.leases import DatabaseLeaseStore as DatabaseLeaseStore
    from .store.schedules.leases import LeaseStore as LeaseStore
    from .triggers.cron import CronTrigger as CronTrigger
    from .triggers.recurrence import RRuleTrigger as RRuleTrigger

_HOMES = {
    "clock": "Clock",
    "declare.backoff": "Exponential Fixed",
    "declare.decorators": "cron interval rrule",
    "declare.prepared": "Prepared",
    "enqueueing.api": "abatch aenqueue_many batch enqueue enqueue_many",
    "enqueueing.functions": "JobFunction bulk_job job",
    "enqueueing.limits": "Limit",
    "exceptions": "Aborted Failed GiveUp InvalidOption InvalidPayload InvalidSchedule LeaseLost "
    "Retry Snooze",
    "execution.context": "JobContext ScheduleContext current_context",
    "execution.observers": "Skipped",
    "runtime.api": "Runtime Scheduler Worker",
    "runtime.worker.publisher": "Message Transport",
    "store.schedules.leases": "DatabaseLeaseStore LeaseStore",
    "triggers.cron": "CronTrigger",
    "triggers.recurrence": "RRuleTrigger",
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names.split())

    # Django imports this package before models may be imported, so names load on first use.
    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
