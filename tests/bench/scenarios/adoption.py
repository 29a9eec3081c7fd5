"""The same Celery task, adopted and on Redis, in two processes. Both keep its result."""

from collections.abc import Iterator
from statistics import median

from tests.bench.lab import Lab
from tests.bench.report import Figure


def adopted(lab: Lab) -> Iterator[Figure]:
    for acks, count, times in (("early", 3000, 1.2), ("late", 8000, 2.5)):
        ours, theirs = [], []
        for _ in lab.rounds():
            with lab.site() as site:
                load = {"handler": acks, "count": lab.size(count)}
                ours.append(site.using(BENCH_MODULE="adopted").run("adoption.adopted", **load))
            with lab.site("celery") as site:
                load = {"count": lab.backlog("noop", "celery")}
                theirs.append(site.using(BENCH_ACKS=acks).run("adoption.on_celery", **load))
        (rate, megabytes), (their_rate, their_megabytes) = (
            map(median, zip(*runs, strict=True)) for runs in (ours, theirs)
        )
        yield Figure(f"Adopted no-ops, acknowledged {acks}", rate, "jobs/s")
        title = f"Against Celery on Redis ({their_rate:,.0f})"
        yield Figure(title, rate / their_rate, "x", ("at least", times))
        yield Figure(f"Memory of all processes (Celery's {their_megabytes:,.0f})", megabytes, "MB")
