"""How late a job starts beside a backlog that is not its own. They need BENCH_MODULE=shaped."""

import time
from datetime import timedelta

from django.utils import timezone

from django_zmsched import batch, enqueue_many
from django_zmsched.models import Job
from tests.bench.ledger import ledger
from tests.bench.project import shaped, tasks
from tests.bench.systems.base import System
from tests.bench.trials import common, fill
from tests.bench.trials.workers import Workers, expect


def beside_dates(system: System, count: int) -> dict[str, float]:
    """Seconds that two jobs are late which come due a second after `count` others."""
    fill.clone(tasks.noop.using(delay=3600).enqueue(n=2), count, over=timedelta())
    fill.settle()
    with Workers(system) as workers:
        workers.wait_until_registered()
        # Moving the dates takes a while, which has to be over before they come due.
        due_at = timezone.now() + timedelta(seconds=3 + count / 20_000)
        Job.objects.update(due_at=due_at, next_attempt_at=due_at)
        due_at += timedelta(seconds=1)
        tasks.noop.using(due_at=due_at, queue="other").enqueue(n=0)
        tasks.noop.using(due_at=due_at, priority=1).enqueue(n=1)
        common.analyze()
        left = (due_at - timezone.now()).total_seconds()
        due = time.monotonic() + left
        expect(left > 2, True, "as the dates being moved in time")
        workers.wait_until(lambda: ledger.started(range(2)), "both jobs had started")
    return {"another queue": ledger.starts[0] - due, "a higher priority": ledger.starts[1] - due}


def beside_keys(system: System, count: int) -> float:
    """Seconds that a job waits, at worst of five, behind `count` keys of another limit."""
    probes, waits = 5, []
    with Workers(system) as workers:
        workers.wait_until_registered()
        enqueue_many(shaped.two_at_a_time.prepare(key, probes) for key in range(count))
        for n in range(probes):
            waits += common.probe(workers, shaped.one_at_a_time.enqueue, range(n, n + 1))
    return max(waits) / 1000


def beside_open_batches(system: System, batches: int, count: int) -> dict[str, float]:
    """The rate of plain jobs, and the seconds until a new batch's callback starts."""
    far = tasks.noop.using(delay=timedelta(days=30))
    fill.open_batches(batch([far.prepare(n=0)]), batches)
    rate = common.drain(system, "noop", count)
    with Workers(system) as workers:
        workers.wait_until_registered()

        def start(n: int) -> None:
            batch([tasks.noop.prepare(n=0)], then=tasks.noop.prepare(n=n))

        waits = common.probe(workers, start, range(count, count + 5))
    return {"rate": rate, "callback": max(waits) / 1000}
