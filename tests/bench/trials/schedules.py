import re
import statistics
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from django.db import connection, transaction

from django_zmsched import DatabaseLeaseStore, Scheduler
from django_zmsched.declare import definition
from django_zmsched.models import Job, Schedule
from django_zmsched.testing import FakeClock
from tests.bench.ledger import ledger
from tests.bench.project import tasks
from tests.bench.systems.base import System
from tests.bench.trials.workers import Workers, expect

LOGGED_STATEMENT = re.compile(rb"LOG:  (?:statement|execute)")


def idle(system: System, schedules: int, seconds: float, server_log: str) -> dict[str, float]:
    """What a replica with nothing due costs. BEGIN and COMMIT count as queries."""
    with Workers(system, env={"PGOPTIONS": "-c log_statement=all"}) as workers:
        workers.wait_until(lambda: Schedule.objects.count() >= schedules, "schedules were stored")
        system.enqueue("noop", 0)
        workers.finish(range(1))
        with Path(server_log).open("rb") as log:
            if not LOGGED_STATEMENT.search(log.read()):
                raise RuntimeError("The server's log shows no statements to count.")
            before = workers.processes[0].cpu_times()
            time.sleep(seconds)
            after = workers.processes[0].cpu_times()
            queries = len(LOGGED_STATEMENT.findall(log.read()))
        # A replica that had stopped working would be cheaper still.
        system.enqueue("noop", 1)
        workers.finish(range(2))
    busy = after.user + after.system - before.user - before.system
    return {"cpu": 100 * busy / seconds, "queries": queries / seconds}


def lateness(system: System, replicas: int, count: int) -> dict[str, float]:
    """Milliseconds from a cluster instant to the start of its handler."""
    from tests.bench.project.ticking import slot

    with Workers(system, replicas) as workers:
        workers.wait_until_registered()
        first = int(time.time()) + 2
        instants = range(first, first + count)
        workers.wait_until(lambda: ledger.runs[slot(instants[-1])], "the last instant", count + 10)
    once = sum(ledger.runs[slot(instant)] == 1 for instant in instants)
    expect(once, count, "instants that started once")
    late = [(ledger.starts[slot(instant)] - _monotonic(instant)) * 1000 for instant in instants]
    return {"median": statistics.median(late), "worst": max(late)}


def due_together(system: System, replicas: int, count: int) -> float:
    """Seconds from the instant that many stored schedules share until all their jobs are done."""
    with Workers(system, replicas) as workers:
        workers.wait_until_registered()
        instant = int(time.time() + 1.5 * count * _seconds_to_store_one()) + 3
        with transaction.atomic():
            _store(count, instant)
        if time.time() >= instant:
            raise RuntimeError("The instant passed before its schedules were stored.")
        finished = workers.finish(range(count))
        expect(system.count("done"), count, "stored results")
    return finished - _monotonic(instant)


def firing(system: System, count: int, kind: str) -> dict[str, float]:
    """What it costs one scheduler to enqueue the jobs of many schedules that share an instant.

    The crons are all alike. No two rules are: each has its own start, up to 27 years back.
    """
    instant, statements = datetime(2030, 8, 30, 9, tzinfo=ZoneInfo("Europe/Berlin")), []
    with FakeClock(instant - timedelta(hours=1)) as clock:
        with transaction.atomic():
            for n in range(count):
                when = {"cron": "0 9 30 * *"}
                if kind == "rule":
                    when = {"rrule": _rule(n), "starts_at": instant - timedelta(days=n)}
                tasks.noop.schedule(
                    f"tenant-{n}", **when, time_zone=instant.tzinfo, payload={"n": n}
                )
        scheduler = Scheduler([tasks.noop], leases=DatabaseLeaseStore())
        scheduler.tick()
        definition._rule.cache_clear()  # A replica has not seen the rules that it fires.
        clock.advance(3600)
        began, cpu = time.monotonic(), time.process_time()
        with connection.execute_wrapper(lambda run, *call: statements.append(1) or run(*call)):
            scheduler.tick()
        cost = {"time": time.monotonic() - began, "CPU time": time.process_time() - cpu}
        scheduler.shutdown()
    expect(Job.objects.count(), count, "enqueued jobs")
    return {**cost, "statements": len(statements)}


def _rule(n: int) -> str:
    """Return a rule that has Friday, 30 August 2030, if it starts `n` days before."""
    if n % 14 == 0:
        return "FREQ=WEEKLY;INTERVAL=2"
    return (
        "FREQ=MONTHLY;BYMONTHDAY=28,29,30;BYSETPOS=-1",
        f"FREQ=MONTHLY;BYMONTHDAY=30;COUNT={n // 27 + 12}",
        "FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1",
        f"FREQ=DAILY;INTERVAL={n}",
        f"FREQ=YEARLY;BYMONTH=8;BYDAY=-1FR;UNTIL={2031 + n % 50}1231",
    )[n % 5]


def _store(count: int, instant: float) -> None:
    expression = f"{datetime.fromtimestamp(instant, UTC):%S %M %H} * * *"
    for n in range(count):
        tasks.noop.schedule(f"tenant-{n}", cron=expression, payload={"n": n})


def _seconds_to_store_one() -> float:
    sample = 200
    began = time.monotonic()
    with transaction.atomic():
        _store(sample, time.time())
        transaction.set_rollback(True)
    return (time.monotonic() - began) / sample


def _monotonic(timestamp: float) -> float:
    return timestamp - time.time() + time.monotonic()
