"""The public `Scheduler`, `Worker` and `Runtime`, which wrap the internal services."""

from collections.abc import Iterable

from ..clock import Clock
from ..common.values import Duration
from ..declare import registry
from ..declare.registry import Registry
from ..execution.observers import Observers, OnError, OnSkipped
from ..store.schedules.leases import LeaseStore
from .scheduler.service import SchedulerService
from .service import Service, share_heartbeat, shortened, stop
from .worker.service import WorkerService


class _Startable:
    _service: Service

    def start(self) -> None:
        self._service.start()

    def shutdown(self, grace: Duration | None = None) -> None:
        """Stop taking work, wait up to `grace` for handlers, abort the rest and free their work."""
        self._service.shutdown(grace)


class Scheduler(_Startable):
    """Fires the schedules in `tasks` (default: those of every installed app).

    Given `leases`, a lease store, it also fires the schedules that are stored in the database.
    """

    _service: SchedulerService

    def __init__(
        self,
        tasks: Iterable[object] | Registry | None = None,
        *,
        clock: Clock | None = None,
        leases: LeaseStore | None = None,
        lease: Duration | None = None,
        grace: Duration | None = None,
        on_error: OnError | None = None,
        on_skipped: OnSkipped | None = None,
    ) -> None:
        observers = Observers(on_error, on_skipped)
        self._service = SchedulerService(
            registry.load(tasks), leases, observers, clock=clock, lease=lease, grace=grace
        )

    def tick(self) -> None:
        """Fire what is due now, and wait for the runs that this starts."""
        self._service.tick()


class Worker(_Startable):
    """Runs the jobs of `tasks`, or of every installed app."""

    _service: WorkerService

    def __init__(
        self,
        tasks: Iterable[object] | Registry | None = None,
        *,
        clock: Clock | None = None,
        lease: Duration | None = None,
        grace: Duration | None = None,
        concurrency: int | None = None,
        queues: Iterable[str] | None = None,
        on_error: OnError | None = None,
    ) -> None:
        self._service = WorkerService(
            registry.load(tasks),
            Observers(on_error),
            clock=clock,
            lease=lease,
            grace=grace,
            concurrency=concurrency,
            queues=queues,
        )

    def run_once(self) -> int:
        """Run jobs until none is due, and return how many were started."""
        return self._service.run_once()


class Runtime:
    """Runs workers and schedulers as one replica, with one heartbeat and one shutdown deadline."""

    def __init__(
        self,
        *,
        schedulers: Iterable[Scheduler] = (),
        workers: Iterable[Worker] = (),
        grace: Duration | None = None,
    ) -> None:
        workers, schedulers = list(workers), list(schedulers)
        # Workers start first and stop last, so that a job which a schedule enqueues has a worker.
        self._to_start: list[_Startable] = [*workers, *schedulers]
        self._to_stop: list[Service] = [each._service for each in [*schedulers, *workers]]
        longest = max((each.grace for each in self._to_stop), default=0)
        self._grace = longest if grace is None else shortened(float("inf"), grace)
        for worker, scheduler in zip(workers, schedulers, strict=False):
            share_heartbeat(worker._service, scheduler._service)

    def start(self) -> None:
        for each in self._to_start:
            each.start()

    def shutdown(self, grace: Duration | None = None) -> None:
        stop(self._to_stop, shortened(self._grace, grace), patient=grace is None)
