"""Trials of our own workers."""

from collections import Counter

from django_zmsched import enqueue_many
from tests.bench.ledger import ledger
from tests.bench.project.models import Row
from tests.bench.systems.base import System
from tests.bench.trials import common
from tests.bench.trials.workers import Workers, expect

MEMORY_SAMPLES = 10


def drain_bulk(system: System, count: int) -> float:
    """Return the items a second of a bulk job that inserts them. It needs BENCH_MODULE=bulk."""
    from tests.bench.project.bulk import record

    enqueue_many(record.prepare(n) for n in range(count))
    common.analyze()
    with Workers(system) as workers:
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "stored results")
    expect(Row.objects.count(), count, "inserted rows")
    expect(Row.objects.values("n").distinct().count(), count, "different rows")
    return rate


def drain_watching_memory(system: System, count: int) -> dict[str, object]:
    """The rate, and the worker's resident megabytes after each tenth of the backlog."""
    system.enqueue_many("noop", range(count))
    common.analyze()
    megabytes = []
    with Workers(system) as workers:
        for sample in range(1, MEMORY_SAMPLES + 1):
            so_far = range(count * sample // MEMORY_SAMPLES)
            workers.wait_until(lambda jobs=so_far: ledger.started(jobs), "another tenth had run")
            maps = workers.processes[0].memory_maps()
            # The ledger's pages grow with the count of jobs, and are not the worker's doing.
            megabytes.append(sum(area.rss for area in maps if area.path != ledger.path) / 1e6)
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "stored results")
    return {"rate": rate, "megabytes": megabytes}


def share(system: System, replicas: int, count: int) -> dict[str, object]:
    """The rate of jobs that wait 50 ms, and the part of them that each replica ran."""
    with Workers(system, replicas) as workers:
        # Enqueued last, or the replica that boots first would have a head start.
        workers.wait_until_registered()
        system.enqueue_many("wait", range(count))
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "stored results")
    ran = Counter(ledger.pids[:count])
    return {"rate": rate, "shares": [ran[process.pid] / count for process in workers.processes]}
