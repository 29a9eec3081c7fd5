import time
from datetime import timedelta

from tests.bench.ledger import ledger
from tests.bench.project import handlers
from tests.bench.project.models import Row
from tests.bench.systems.base import System
from tests.bench.trials.common import analyze
from tests.bench.trials.workers import Workers, expect


def steps(system: System, count: int, inserts: bool) -> float:
    """Steps a second, through a backlog of workflows."""
    system.enqueue_flows(count, inserts)
    analyze()
    with Workers(system) as workers:
        rate = workers.rate(range(count))
        expect(system.count("done"), count, "finished workflows")
    expect(Row.objects.count(), count * handlers.STEPS * inserts, "inserted rows")
    return rate * handlers.STEPS


def gather(system: System, count: int) -> float:
    """Children a second, from the first one's start until their parent is done."""
    from tests.bench.project.flows import parent

    sent = parent.enqueue(count)
    with Workers(system) as workers:
        workers.wait_until(lambda: ledger.started(range(count)), "every child had started")
        workers.wait_until(lambda: sent._reload().finished, "the parent had finished")
        finished = time.monotonic()
    expect(sent.result, count, "results")
    ledger.check(range(count))
    return count / (finished - min(ledger.starts[:count]))


def loop(system: System, count: int) -> dict[str, float]:
    """Milliseconds for a step and a sleep, at the start of a long loop and at its end."""
    from tests.bench.project import flows

    flows.loop.enqueue(count)
    with Workers(system) as workers:
        workers.wait_until(lambda: ledger.started(range(count)), "the loop had ended", 900)
    starts, few = ledger.starts, count // 20
    spans = {"first": starts[few] - starts[0], "last": starts[count - 1] - starts[count - 1 - few]}
    return {which: seconds * 1000 / few for which, seconds in spans.items()}


def fill_with_sleepers(system: System, count: int) -> None:
    from django_zmsched.models import Job
    from tests.bench.project.flows import sleeper
    from tests.bench.trials import fill

    sent = sleeper.enqueue()
    with Workers(system) as workers:
        workers.wait_until(lambda: sent._reload().waits_for, "it slept")
    fill.clone(Job.objects.get(), count, over=timedelta(days=1))
    fill.copy_step_to_every_job()
    fill.settle()
