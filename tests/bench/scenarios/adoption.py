"""The same Celery task, adopted and on Redis. Both keep its result."""

from collections.abc import Iterator
from statistics import median

from tests.bench.lab import Lab
from tests.bench.report import Figure


def adopted(lab: Lab) -> Iterator[Figure]:
    for acks, count, times in (("early", 3000, 1), ("late", 8000, 3)):
        ours, theirs = [], []
        for _ in lab.rounds():
            with lab.site() as site:
                load = {"handler": acks, "count": lab.size(count)}
                ours.append(site.using(BENCH_MODULE="adopted").run("adoption.drain", **load))
            with lab.site("celery") as site:
                load = {"handler": "noop", "count": lab.backlog("noop", "celery")}
                theirs.append(site.using(BENCH_ACKS=acks).run("common.drain", **load))
        yield Figure(f"Adopted no-ops, acknowledged {acks}", median(ours), "jobs/s")
        title = f"Against Celery on Redis ({median(theirs):,.0f})"
        yield Figure(title, median(ours) / median(theirs), "x", ("at least", times))
