"""Trials of our own workers."""

import os
from collections import Counter

import psycopg

from tests.bench.ledger import ledger
from tests.bench.systems.base import System
from tests.bench.trials import common
from tests.bench.trials.workers import Workers, expect

MEMORY_SAMPLES = 10


def drain_under_snapshot(system: System, count: int) -> float:
    """An old snapshot, such as a backup holds, keeps PostgreSQL from removing dead rows."""
    with psycopg.connect(os.environ["BENCH_DATABASE"]) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1 FROM django_zmsched_job LIMIT 1")
        return common.drain(system, "noop", count)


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
