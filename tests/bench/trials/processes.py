"""Trials on a worker whose child processes have started, as Celery's have before its first task."""

import statistics
from functools import partial

from tests.bench.systems.base import Mixed, System
from tests.bench.trials.common import probe
from tests.bench.trials.workers import Workers

WARM_UP = range(100)


def _send(system: System, handler: str, jobs: range) -> None:
    system.enqueue_mixed([Mixed(handler, n) for n in jobs])


def drain(system: System, handler: str, count: int) -> float:
    with Workers(system, options=["--concurrency=2"]) as workers:
        _send(system, handler, WARM_UP)
        workers.finish(WARM_UP)
        _send(system, handler, jobs := range(len(WARM_UP), len(WARM_UP) + count))
        return workers.rate(jobs)


def added_latency(system: System, count: int) -> float:
    """How many milliseconds later a job starts in a warm child than in a thread."""

    def send_one(handler: str, n: int) -> None:
        _send(system, handler, range(n, n + 1))

    with Workers(system, options=["--concurrency=2"]) as workers:
        _send(system, "isolated_noop", WARM_UP)
        workers.finish(WARM_UP)
        medians = []
        for turn, handler in enumerate(["noop", "isolated_noop"], 1):
            jobs = range(turn * 1000, turn * 1000 + count)
            medians.append(statistics.median(probe(workers, partial(send_one, handler), jobs)))
    return medians[1] - medians[0]
