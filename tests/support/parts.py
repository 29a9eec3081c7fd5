"""What stands behind a `Worker` and a `Scheduler`, for tests that drive or watch an inner part."""

from django_zmsched.declare import registry
from django_zmsched.declare.jobspec import spec_of
from django_zmsched.execution.observers import Observers
from django_zmsched.runtime.scheduler.service import SchedulerService
from django_zmsched.runtime.worker.service import WorkerService
from django_zmsched.store.limits.catalog import Catalog


def worker(tasks, **options):
    return WorkerService(registry.load(tasks), Observers(), **options)


def scheduler(tasks, *, leases=None, on_error=None, on_skipped=None, **options):
    observers = Observers(on_error, on_skipped)
    return SchedulerService(registry.load(tasks), leases, observers, **options)


def heartbeat(tasks):
    """Return a worker's heartbeat, which beats only when it is polled."""
    member = worker(tasks)
    member.heartbeat.join(member)
    return member.heartbeat


def catalog(*jobs):
    return Catalog({spec.name: spec.limits for spec in map(spec_of, jobs)})
