"""Enqueueing, running, failing and pruning together, for long enough to show a drift."""

import random
import statistics
import time

from django.db import connection

from django_zmsched.models import Job
from tests.bench.ledger import ledger
from tests.bench.project.handlers import NAMES
from tests.bench.systems.base import Mixed, System
from tests.bench.trials.workers import Workers

CHUNK = 50
FAILING = 0.05


def _megabytes() -> float:
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_total_relation_size(%s)", [Job._meta.db_table])
        return cursor.fetchone()[0] / 1e6


def run(system: System, seconds: int, per_second: int) -> list[dict[str, float]]:
    """For each third: jobs a second, the p99 of the wait in ms, and the table's size at its end."""
    chance, third = random.Random(0), seconds * per_second // 3 // CHUNK * CHUNK

    def job(n: int) -> Mixed:
        name = chance.randrange(NAMES)
        return Mixed("die" if chance.random() < FAILING else f"named_{name}", n, f"queue{name % 5}")

    sent, sizes = [], []
    with Workers(system) as workers:
        workers.wait_until_registered()
        began = time.monotonic()
        for first in range(0, 3 * third, CHUNK):
            time.sleep(max(0, began + first / per_second - time.monotonic()))
            sent.append(time.monotonic())
            system.enqueue_mixed([job(n) for n in range(first, first + CHUNK)])
            if (first + CHUNK) % third == 0:
                sizes.append(_megabytes())
        workers.finish(range(3 * third))

    def figures(part: int) -> dict[str, float]:
        jobs = range(part * third, (part + 1) * third)
        waits = [ledger.starts[n] - sent[n // CHUNK] for n in jobs]
        took = max(ledger.starts[jobs.start : jobs.stop]) - sent[jobs.start // CHUNK]
        p99 = statistics.quantiles(waits, n=100)[98]
        return {"rate": third / took, "lag": p99 * 1000, "size": sizes[part]}

    return [figures(part) for part in range(3)]
