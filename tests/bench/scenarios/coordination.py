from collections.abc import Iterator
from statistics import median

from tests.bench.lab import Lab
from tests.bench.report import Figure


def limit(lab: Lab) -> Iterator[Figure]:
    held = lab.size(100_000)
    with lab.site() as site:
        delay = site.using(BENCH_MODULE="limited").run(
            "coordination.latency_beside_held_tenant", held=held, count=lab.size(40)
        )
    label = f"Another tenant's wait beside {held:,} held jobs"
    yield Figure(f"{label}, on arrival", delay["first"], "ms", ("under", 100))
    yield Figure(f"{label}, afterwards", delay["median"], "ms", ("under", 100))


def batch(lab: Lab) -> Iterator[Figure]:
    count = lab.size(100_000)
    plain, batched = [], []
    for _ in lab.rounds(default=1):
        plain.append(lab.run("common.drain", handler="noop", count=count))
        batched.append(lab.run("coordination.drain_batch", count=count))
    ratio = median(batched) / median(plain)
    yield Figure(f"A batch of {count:,}", median(batched), "jobs/s")
    yield Figure("A batch against plain jobs", ratio, "x", ("at least", 0.7))
