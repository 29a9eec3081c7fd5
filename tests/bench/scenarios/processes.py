"""Isolated jobs, against threads and against Celery's prefork pool. Each has two slots."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from tests.bench.lab import Lab
from tests.bench.report import Figure


def isolated(lab: Lab) -> Iterator[Figure]:
    def run(trial: str, **arguments: object) -> float:
        with lab.site() as site:
            return site.using(BENCH_MODULE="isolated").run(f"processes.{trial}", **arguments)

    samples = defaultdict(list)
    for _ in lab.rounds():
        for handler, count in (
            ("isolated_noop", 8000),
            ("compute", 100),
            ("isolated_compute", 200),
        ):
            samples[handler].append(run("drain", handler=handler, count=lab.size(count)))
        count = lab.backlog("noop", "celery")
        samples["celery"].append(lab.run("common.drain", "celery", handler="noop", count=count))
        samples["added"].append(run("added_latency", count=lab.size(40)))
    noop, threads, compute, celery, added = map(median, samples.values())
    yield Figure("Isolated no-ops", noop, "jobs/s")
    yield Figure(
        f"Against Celery's prefork pool ({celery:,.0f})", noop / celery, "x", ("at least", 2)
    )
    yield Figure("A warm child adds to the start", added, "ms", ("under", 3))
    yield Figure("CPU-bound, isolated against threads", compute / threads, "x", ("at least", 1.8))
