"""Steps beside Absurd and DBOS, and what waiting costs."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from tests.bench.lab import Lab
from tests.bench.report import Figure, number
from tests.bench.systems import OURS

WORKFLOWS = {OURS: 2000, "absurd": 600, "dbos": 300}


def _run(lab: Lab, trial: str, system: str = OURS, **arguments: object) -> Any:
    with lab.site(system) as site:
        return site.using(BENCH_MODULE="flows").run(trial, **arguments)


def steps(lab: Lab) -> Iterator[Figure]:
    for title, inserts, times in (("No-op steps", False, 2.5), ("Steps that insert", True, 1.2)):
        samples = defaultdict(list)
        for _ in lab.rounds():
            for system, count in WORKFLOWS.items():
                load = {"count": lab.size(count // (1 + inserts)), "inserts": inserts}
                samples[system].append(_run(lab, "workflows.steps", system, **load))
        for system, rates in samples.items():
            runs = " ".join(map(number, rates))
            yield Figure(f"{title}: {system} ({runs})", median(rates), "steps/s")
        ratio = median(samples[OURS]) / median(samples["absurd"])
        yield Figure(f"{title} against absurd", ratio, "x", ("at least", times))


def gather(lab: Lab) -> Iterator[Figure]:
    count, children, plain = lab.size(10_000), [], []
    for _ in lab.rounds():
        children.append(_run(lab, "workflows.gather", count=count))
        plain.append(_run(lab, "common.drain", handler="noop", count=count))
    yield Figure(f"A gather of {count:,}", median(children), "jobs/s")
    ratio = median(children) / median(plain)
    yield Figure("Against as many plain jobs", ratio, "x", ("at least", 0.5))


def loop(lab: Lab) -> Iterator[Figure]:
    count = max(20, lab.size(1000))
    for which, taken in _run(lab, "workflows.loop", count=count).items():
        yield Figure(f"A step and a sleep, of {count:,} in a loop: the {which}", taken, "ms")


def sleepers(lab: Lab) -> Iterator[Figure]:
    for count in (1, lab.size(1_000_000)):
        with lab.site() as plain:
            site = plain.using(BENCH_MODULE="flows")
            site.run("workflows.fill_with_sleepers", count=count)
            log = str(lab.postgres.directory / "log")
            idle = site.run("schedules.idle", schedules=0, seconds=10, server_log=log)
        yield Figure(f"Idle beside {count:,} sleeping: CPU", idle["cpu"], "%", ("under", 1))
        yield Figure(f"Idle beside {count:,} sleeping: queries", idle["queries"], "a second")
