"""Encrypted jobs."""

from django_zmsched import enqueue_many
from tests.bench.project import encrypted
from tests.bench.systems.base import System
from tests.bench.trials import common
from tests.bench.trials.workers import Workers, expect


def drain(system: System, handler: str, count: int) -> float:
    enqueue_many(getattr(encrypted, handler).prepare(n) for n in range(count))
    common.analyze()
    with Workers(system) as workers:
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "stored results")
    return rate
