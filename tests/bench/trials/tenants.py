"""Trials of fair keys, several limits and debounce. They need BENCH_MODULE=tenants."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from django.db import connection, transaction

from django_zmsched import conf, enqueue_many
from django_zmsched.models import Job
from tests.bench.ledger import ledger
from tests.bench.project import tenants
from tests.bench.systems.base import System
from tests.bench.trials import common, snapshots
from tests.bench.trials.workers import Workers, expect

PROBES = 20


def _send(kind: str, keys: int, jobs: range) -> None:
    if kind == "debounced":
        each = (tenants.plain.using(debounce_key=str(n), delay=0).prepare(0, n) for n in jobs)
        enqueue_many(each)
    else:
        enqueue_many(getattr(tenants, kind).prepare(n % keys, n) for n in jobs)


def drain(system: System, kind: str, keys: int, count: int) -> float:
    _send(kind, keys, range(count))
    common.analyze()
    with Workers(system) as workers:
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "stored results")
    return rate


def under_snapshot(system: System, kind: str, keys: int, passed: int, backlog: int) -> object:
    return snapshots.of_load(system, partial(_send, kind, keys), passed, 240, backlog, 60)


def behind_one_key(system: System, kind: str, count: int) -> dict[str, float]:
    """Time other keys' jobs behind one key's backlog, and count that key's running jobs."""
    task, first = getattr(tenants, kind), PROBES + 1
    big = "big" if kind == "slow_fair" else "busy"

    def enqueue(n: int) -> None:
        task.enqueue(f"tenant-{n}", n)

    with Workers(system) as workers:
        common.probe(workers, enqueue, range(1))
        enqueue_many(task.prepare(big, n) for n in range(first, first + count))
        [on_arrival] = common.probe(workers, enqueue, range(1, 2))
        later = common.probe(workers, enqueue, range(2, first))
        began, before = time.monotonic(), ledger.count(range(first, first + count))
        time.sleep(2)
        rate = (ledger.count(range(first, first + count)) - before) / (time.monotonic() - began)
    # Each of the big key's jobs takes 50 ms, so its rate says how many slots it has had.
    share = rate * 0.05 / conf.settings().concurrency
    return {"worst": max(on_arrival, *later), "median": statistics.median(later), "share": share}


def enqueue_singly(system: System, count: int) -> dict[str, float]:
    """Enqueues a second with each kind of key, in turns: on new keys, and on one that waits."""
    seconds = {}
    for n in range(count):
        for kind in ("dedupe_key", "debounce_key"):
            for label, key in (("new", str(n)), ("repeated", "same")):
                began = time.monotonic()
                tenants.plain.using(**{kind: key}, delay=3600).enqueue(0, n)
                took = time.monotonic() - began
                seconds[f"{kind} {label}"] = seconds.get(f"{kind} {label}", 0) + took
    return {each: count / took for each, took in seconds.items()}


def eight_callers(system: System, each: int) -> float:
    """Calls a second on one key. It fails on a deadlock, or if the last call does not run."""
    call = tenants.plain.using(debounce_key="one", delay=0.05, max_delay=0.2).enqueue
    order = []

    def caller(first: int) -> None:
        for n in range(first, first + each):
            with transaction.atomic():  # In a transaction, a deadlock is raised and not retried.
                call(0, n)
                order.append(n)  # The call holds its job's row until the commit.
        connection.close()

    with Workers(system) as workers, ThreadPoolExecutor(8) as pool:
        began = time.monotonic()
        list(pool.map(caller, range(0, 8 * each, each)))
        rate = 8 * each / (time.monotonic() - began)
        unfinished = Job.objects.exclude(state="done").exists
        workers.wait_until(lambda: not unfinished(), "every job was done")
        ran_last = max(range(8 * each), key=ledger.starts.__getitem__)
        expect(ran_last, order[-1], "as the call that ran last")
    return rate
