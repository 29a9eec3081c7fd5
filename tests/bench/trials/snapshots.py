"""Loads before and after many jobs have passed under an old snapshot, as a backup holds one.

A query for the system's rows reads every dead one too. So these trials watch the ledger, and ask
the database only when a measure is over. Each returns how far it got if its time runs out.
"""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial

import psutil
from django.db import connection, transaction
from django.utils import timezone

from tests.bench.ledger import ledger
from tests.bench.systems.base import System
from tests.bench.trials import common, shaped
from tests.bench.trials.workers import Workers, expect

#: Enqueues the jobs in one transaction. For jobs with a date, it returns when they come due.
Enqueue = Callable[[range], float | None]

PER_SECOND = 200
#: How many jobs are enqueued together while they pass.
CHUNK = 5000
WARM_UP = 200
#: The seconds that a system has to store its last results before it is asked for them.
SETTLE = 0.1
#: The seconds that the jobs which are already enqueued have to finish after a time limit.
PATIENCE = 900


@contextmanager
def held_snapshot() -> Iterator[None]:
    with closing(connection.copy()) as reader, reader.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            cursor.execute("SELECT 1")
        else:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            cursor.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT")
        yield
        # This fails if the server has ended the session, and so the snapshot, too early.
        cursor.execute("COMMIT")


def mixed(
    system: System,
    passed: int,
    pass_within: float,
    backlog: int,
    drain_within: float,
    cpu: dict[str, int] | None = None,
) -> dict[str, object]:
    """Measure no-ops of many names on one warm worker. It needs BENCH_MODULE=shaped.

    With `cpu`, which has the arguments of `_cpu`, the server's CPU is measured too.
    """

    def enqueue(jobs: range) -> None:
        load = shaped.mixed_jobs(jobs, queues=5, priorities=3)
        with transaction.atomic():
            system.enqueue_mixed(load)

    def measure(workers: Workers) -> dict[str, float]:
        _warm_up(workers, enqueue)
        found = _cpu(system, workers, **cpu) if cpu else {}
        return found | _drain(system, workers, enqueue, backlog, drain_within)

    return _before_and_after(system, measure, enqueue, passed, pass_within)


def feature(
    system: System, kind: str, passed: int, pass_within: float, backlog: int, drain_within: float
) -> dict[str, object]:
    """Measure one kind of our jobs on one warm worker. It needs BENCH_MODULE=features."""
    from django_zmsched import enqueue_many
    from tests.bench.project import features, tasks

    def dated(jobs: range) -> float:
        # The date must still be ahead at the commit, or the jobs would never wait for it.
        lead = 1.5 + len(jobs) / 4000
        due = time.monotonic() + lead
        send(tasks.noop.using(due_at=timezone.now() + timedelta(seconds=lead)).prepare, jobs)
        return due

    def send(prepare: Callable[[int], object], jobs: range) -> None:
        with transaction.atomic():
            enqueue_many(map(prepare, jobs))

    enqueue = {
        "many-keys": partial(send, lambda n: features.paired.prepare(n % 1000, n)),
        "one-key": partial(send, partial(features.paired.prepare, 0)),
        "rate": partial(send, features.metered.prepare),
        "dates": dated,
        "workflows": partial(send, features.errand.prepare),
    }[kind]
    return of_load(system, enqueue, passed, pass_within, backlog, drain_within)


def of_load(
    system: System,
    enqueue: Enqueue,
    passed: int,
    pass_within: float,
    backlog: int,
    drain_within: float,
) -> dict[str, object]:
    def measure(workers: Workers) -> dict[str, float]:
        _warm_up(workers, enqueue)
        return _drain(system, workers, enqueue, backlog, drain_within)

    return _before_and_after(system, measure, enqueue, passed, pass_within)


def one_backlog(system: System, count: int, within: float, held: bool) -> dict[str, float]:
    """Time a backlog that was enqueued before the worker started, from its first start."""
    with held_snapshot() if held else nullcontext():
        system.enqueue_mixed(shaped.mixed_jobs(range(count), queues=5, priorities=3))
        common.analyze()
        with Workers(system) as workers:
            workers.wait_until(lambda: ledger.count(range(count)), "a job had started")
            began = min(filter(None, ledger.starts[:count]))
            return _time(system, workers, range(count), began, within)


def _before_and_after(
    system: System,
    measure: Callable[[Workers], dict[str, float]],
    enqueue: Enqueue,
    passed: int,
    within: float,
) -> dict[str, object]:
    with Workers(system) as workers:
        before = measure(workers)
        workers.finish(range(int(before["of"])), PATIENCE)
        with held_snapshot():
            passed = _pass(workers, enqueue, passed, within)
            return {"before": before, "passed": passed, "after": measure(workers)}


def _pass(workers: Workers, enqueue: Enqueue, count: int, within: float) -> int:
    """Put jobs through the worker, two chunks at a time, and return how many have passed."""
    ledger.forget()
    deadline, sent = time.monotonic() + within, 0
    while sent < count and time.monotonic() < deadline:
        earlier, sent = range(sent), min(sent + CHUNK, count)
        enqueue(range(earlier.stop, sent))
        workers.wait_until(partial(ledger.started, earlier), "a chunk had started", PATIENCE)
    workers.finish(range(sent), PATIENCE)
    return sent


def _warm_up(workers: Workers, enqueue: Enqueue) -> None:
    if connection.vendor == "postgresql":
        # Otherwise a measure would pay for writing out the pages of the jobs before it.
        with connection.cursor() as cursor:
            cursor.execute("CHECKPOINT")
    ledger.forget()
    enqueue(range(WARM_UP))
    workers.finish(range(WARM_UP), PATIENCE)


def _drain(
    system: System, workers: Workers, enqueue: Enqueue, count: int, within: float
) -> dict[str, float]:
    """Time a backlog from its commit, or from its date if it has one."""
    ledger.forget()
    due = enqueue(range(count))
    if connection.vendor != "postgresql":
        # With no LISTEN, the worker learns of it at its next poll, which would only add noise.
        workers.wait_until(lambda: ledger.count(range(count)), "a job had started", PATIENCE)
    return _time(system, workers, range(count), max(time.monotonic(), due or 0), within)


def _time(
    system: System, workers: Workers, jobs: range, began: float, within: float
) -> dict[str, float]:
    """Return how many of the jobs ran, and in how many seconds."""
    if not _started_by(workers, jobs, began + within):
        ran, ended = ledger.count(jobs), time.monotonic()
    else:
        starts = ledger.starts[jobs.start : jobs.stop]
        ran, began, ended = len(jobs), min(began, min(starts)), max(starts)
        time.sleep(SETTLE)
        # Results that lag count against the system, but the time that it takes to ask does not.
        while system.count("running"):
            ended = time.monotonic()
            expect(ended < began + within + PATIENCE, True, "as the results being stored in time")
            time.sleep(0.02)
        ledger.check(jobs)
    return {"ran": ran, "of": len(jobs), "seconds": ended - began, "rate": ran / (ended - began)}


def _started_by(workers: Workers, jobs: range, deadline: float) -> bool:
    with suppress(TimeoutError):
        left = deadline - time.monotonic()
        workers.wait_until(partial(ledger.started, jobs), "every job had started", left)
    return ledger.started(jobs)


def _cpu(system: System, workers: Workers, server: int, singly: int, idle: int) -> dict[str, float]:
    """Measure the server whose pid is given: under single enqueues, and then for `idle` seconds.

    The first is in milliseconds a job, and the second in percent of a core.
    """
    ledger.forget()
    jobs = range(singly)
    load = shaped.mixed_jobs(jobs, queues=5, priorities=3)
    with _metering(server) as busy:
        gap, send_at = random.Random(0).expovariate, time.monotonic()
        for job in load:
            send_at += gap(PER_SECOND)
            time.sleep(max(0, send_at - time.monotonic()))
            system.enqueue_mixed([job])
        workers.wait_until(partial(ledger.started, jobs), "every job had started", PATIENCE)
        time.sleep(SETTLE)
    workers.finish(jobs, PATIENCE)
    with _metering(server) as resting:
        time.sleep(idle)
    return {
        **{f"busy_{part}": seconds / singly * 1000 for part, seconds in busy.items()},
        **{f"idle_{part}": seconds / idle * 100 for part, seconds in resting.items()},
    }


@contextmanager
def _metering(server: int) -> Iterator[dict[str, float]]:
    """Yield a dict that gets the block's seconds of CPU, in the `server` and in its `sessions`.

    The difference is mostly autovacuum, which keeps returning to rows that it may not remove.
    """
    spent: dict[str, float] = {}
    before = _cpu_by_process(server)
    yield spent
    after = _cpu_by_process(server)
    with connection.cursor() as cursor:
        cursor.execute("SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'")
        sessions = [pid for (pid,) in cursor.fetchall() if pid in after]
    spent["server"] = sum(after.values()) - sum(before.values())
    spent["sessions"] = sum(after[pid] - before.get(pid, 0) for pid in sessions)


def _cpu_by_process(server: int) -> dict[int, float]:
    """Return each process's seconds of CPU. The first includes its children that have ended."""
    parent = psutil.Process(server)
    while True:
        with suppress(psutil.NoSuchProcess):
            return {each.pid: sum(each.cpu_times()[:4]) for each in (*parent.children(), parent)}
        if not parent.is_running():
            raise RuntimeError("The database server has ended.")
