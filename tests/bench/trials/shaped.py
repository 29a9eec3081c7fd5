"""Loads with many names, queues, limits, failures or dates. They need BENCH_MODULE=shaped."""

import random
import time
from collections.abc import Sequence
from datetime import timedelta

import psutil
from django.utils import timezone

from tests.bench.project.handlers import NAMES
from tests.bench.systems.base import Mixed, System
from tests.bench.trials import common
from tests.bench.trials.workers import Workers, expect


def mixed_jobs(jobs: range, queues: int, priorities: int = 1) -> list[Mixed]:
    """Each name has its queue."""
    pick = random.Random(jobs.start).randrange
    names = [pick(NAMES) for _ in jobs]
    return [
        Mixed(f"named_{name}", n, f"queue{name % queues}", pick(priorities))
        for n, name in zip(jobs, names, strict=True)
    ]


def _drain(system: System, count: int) -> float:
    common.analyze()
    with Workers(system) as workers:
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "stored results")
    return rate


def mixed(system: System, count: int, queues: int, priorities: int) -> float:
    system.enqueue_mixed(mixed_jobs(range(count), queues, priorities))
    return _drain(system, count)


def one_handler(
    system: System, handler: str, count: int, options: Sequence[str] = ()
) -> dict[str, float]:
    """The rate, and the most megabytes that the worker had."""
    system.enqueue_mixed([Mixed(handler, n) for n in range(count)])
    common.analyze()
    with Workers(system, options=options) as workers:
        rate = workers.rate(range(count))
        expect(system.count("waiting"), 0, "jobs left")
        return {"rate": rate, "megabytes": workers.peak_megabytes()}


def trickle(system: System, count: int, per_second: int, server: int) -> float:
    """Milliseconds of CPU a job, of the worker and of the database server whose pid is given."""
    jobs = mixed_jobs(range(common.WARM_UP + count), queues=5)
    with Workers(system) as workers:
        system.enqueue_mixed(jobs[: common.WARM_UP])
        workers.finish(range(common.WARM_UP))
        processes = [*workers.processes, psutil.Process(server)]
        before, send_at = _cpu_seconds(processes), time.monotonic()
        gap = random.Random(0).expovariate
        for job in jobs[common.WARM_UP :]:
            send_at += gap(per_second)
            time.sleep(max(0, send_at - time.monotonic()))
            system.enqueue_mixed([job])
        workers.finish(range(len(jobs)))
        return (_cpu_seconds(processes) - before) / count * 1000


def _cpu_seconds(parents: Sequence[psutil.Process]) -> float:
    """Of children too, living or ended."""
    family = [each for parent in parents for each in (parent, *parent.children())]
    return sum(sum(each.cpu_times()[:4]) for each in family)


def limited(system: System, count: int, keys: int) -> float:
    from django_zmsched import enqueue_many
    from tests.bench.project.shaped import two_at_a_time

    enqueue_many(two_at_a_time.prepare(n % keys, n) for n in range(count))
    return _drain(system, count)


def chain(system: System, count: int) -> float:
    system.enqueue_mixed([Mixed("hop", count - 1)])
    return _drain(system, count)


def dates(system: System, count: int) -> float:
    """Jobs a second, from the instant at which they all come due."""
    from django_zmsched import enqueue_many
    from tests.bench.project.tasks import noop

    due_at = timezone.now() + timedelta(seconds=5)
    dated = noop.using(due_at=due_at)
    enqueue_many(dated.prepare(n) for n in range(count))
    common.analyze()
    with Workers(system) as workers:
        workers.wait_until_registered()
        left = (due_at - timezone.now()).total_seconds()
        due = time.monotonic() + left
        expect(left > 0, True, "as the worker being up in time")
        return count / (workers.finish(range(count)) - due)
