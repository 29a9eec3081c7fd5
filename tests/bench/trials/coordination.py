import statistics

from django.db import transaction

from django_zmsched import batch, enqueue_many
from tests.bench.project import tasks
from tests.bench.systems.base import System
from tests.bench.trials import common
from tests.bench.trials.workers import Workers, expect


def drain_batch(system: System, count: int) -> float:
    """Jobs a second through one batch, its callback included."""
    noop = tasks.noop.using()
    with transaction.atomic():
        batch((noop.prepare(n=n) for n in range(count)), then=noop.prepare(n=count))
    common.analyze()
    with Workers(system) as workers:
        rate = workers.rate(range(count + 1))
        expect(system.count("done"), count + 1, "stored results")
    return rate


def latency_beside_held_tenant(system: System, held: int, count: int) -> dict[str, float]:
    """Milliseconds until other tenants' jobs start: as the backlog arrives, and from then on."""
    from tests.bench.project.limited import BUSY, per_tenant

    def enqueue(n: int) -> None:
        per_tenant.enqueue(tenant=f"tenant-{n}", n=n)

    with Workers(system) as workers:
        common.probe(workers, enqueue, range(1))
        with transaction.atomic():
            enqueue_many(per_tenant.using().prepare(tenant=BUSY, n=n) for n in range(held))
        [first] = common.probe(workers, enqueue, range(1, 2))
        later = common.probe(workers, enqueue, range(2, 2 + count))
        workers.wait_until(
            lambda: system.count("running") == 1, "the busy tenant had one job running", patience=10
        )
    return {"first": first, "median": statistics.median(later)}
