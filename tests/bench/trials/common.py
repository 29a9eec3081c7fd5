"""The trials that every system takes."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

from django.db import connection

from tests.bench.ledger import ledger
from tests.bench.project.models import Row
from tests.bench.systems.base import System
from tests.bench.trials.workers import Workers, expect

WARM_UP = 16


def install(system: System) -> None:
    system.install()


def analyze() -> None:
    """Gather statistics now, so that no run depends on when autovacuum comes round."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")


def drain(system: System, handler: str, count: int, options: Sequence[str] = ()) -> float:
    """Jobs a second through a backlog that was enqueued before the worker started."""
    return drain_and_weigh(system, handler, count, options)[0]


def drain_and_weigh(
    system: System, handler: str, count: int, options: Sequence[str] = ()
) -> tuple[float, float]:
    """As `drain`, with the megabytes that the worker's processes then use."""
    done_before = system.count("done")
    system.enqueue_many(handler, range(count))
    analyze()
    with Workers(system, options=options) as workers:
        rate = workers.rate(range(count))
        # Counted before the worker stops: a result that it flushes on the way out came too late.
        expect(system.count("done") - done_before, count, "stored results")
        megabytes = workers.megabytes()
    if handler.endswith("insert"):
        expect(Row.objects.count(), count, "inserted rows")
    return rate, megabytes


def probe(workers: Workers, enqueue: Callable[[int], object], jobs: range) -> list[float]:
    """Enqueue the jobs some 50 ms apart, and return the milliseconds until each started."""
    sent = {}
    for n in jobs:
        # Uneven gaps, so as not to fall into step with a worker that polls.
        time.sleep(random.uniform(0.04, 0.06))
        sent[n] = time.monotonic()
        enqueue(n)
    workers.wait_until(lambda: ledger.started(jobs), "every job had started")
    ledger.check(jobs)
    return [(ledger.starts[n] - sent[n]) * 1000 for n in jobs]


def latency(system: System, count: int) -> dict[str, float]:
    with Workers(system) as workers:
        system.enqueue_many("noop", range(WARM_UP))
        workers.finish(range(WARM_UP))
        delays = probe(workers, partial(system.enqueue, "noop"), range(WARM_UP, WARM_UP + count))
    return {"median": statistics.median(delays), "worst": max(delays)}


def enqueue_singly(system: System, count: int) -> float:
    """Enqueues a second from one caller, each committed by itself, with no worker running."""
    for n in range(WARM_UP):
        system.enqueue("noop", n)
    began = time.monotonic()
    for n in range(count):
        system.enqueue("noop", n)
    elapsed = time.monotonic() - began
    expect(system.count("waiting"), WARM_UP + count, "waiting jobs")
    return count / elapsed


def enqueue_in_bulk(system: System, count: int) -> float:
    system.enqueue_many("noop", range(WARM_UP))
    began = time.monotonic()
    system.enqueue_many("noop", range(count))
    elapsed = time.monotonic() - began
    expect(system.count("waiting"), WARM_UP + count, "waiting jobs")
    return count / elapsed
