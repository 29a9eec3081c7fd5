from collections.abc import Iterator
from statistics import median

from tests.bench.lab import Lab, Site
from tests.bench.report import Figure


def idle(lab: Lab) -> Iterator[Figure]:
    for count in (10, lab.size(1_000)):
        with lab.site() as site:
            declaring = site.using(BENCH_MODULE="dormant", BENCH_CRONS=str(count))
            yield from _idle(lab, declaring, count, "cluster schedules")
    with lab.site() as site:
        count = lab.size(100_000)
        site.run("fill.stored_schedules", count=count)
        yield from _idle(lab, site, count, "stored schedules")


def _idle(lab: Lab, site: Site, count: int, kind: str) -> Iterator[Figure]:
    cost = site.run(
        "schedules.idle",
        schedules=count,
        seconds=max(2, 10 * lab.scale),
        server_log=str(lab.postgres.directory / "log"),
    )
    yield Figure(f"Idle CPU with {count:,} {kind}", cost["cpu"], "% core", ("under", 1))
    yield Figure(f"Idle queries with {count:,} {kind}", cost["queries"], "queries/s", ("under", 5))


def lateness(lab: Lab) -> Iterator[Figure]:
    with lab.site() as site:
        late = site.using(BENCH_MODULE="ticking").run("schedules.lateness", replicas=3, count=10)
    yield Figure("A cluster instant starts late by, median", late["median"], "ms")
    yield Figure("A cluster instant starts late by, worst", late["worst"], "ms")


def due_together(lab: Lab) -> Iterator[Figure]:
    count = lab.size(10_000)
    seconds = lab.run("schedules.due_together", replicas=2, count=count)
    yield Figure(f"{count:,} stored schedules due at once have run in", seconds, "s", ("under", 10))


def rules(lab: Lab) -> Iterator[Figure]:
    """Rules against crons, in pairs, so that a busy machine slows both alike."""
    count = lab.size(10_000)
    pairs = [
        [lab.run("schedules.firing", count=count, kind=kind) for kind in ("rule", "cron")]
        for _ in lab.rounds()
    ]
    seconds = median(rule["time"] for rule, _ in pairs)
    yield Figure(f"{count:,} stored rules due at once are fired in", seconds, "s")
    for cost in ("time", "CPU time", "statements"):
        ratio = median(rule[cost] / cron[cost] for rule, cron in pairs)
        yield Figure(f"Their {cost}, against that of crons", ratio, "times", ("at most", 2))
