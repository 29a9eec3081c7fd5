"""Whether speed and size hold as the table grows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

from tests.bench.lab import Lab, Site
from tests.bench.report import Figure, number

KEEPS_PACE = ("at least", 0.8)


def enqueue_many(lab: Lab) -> Iterator[Figure]:
    single, bulk = [], []
    for _ in lab.rounds():
        single.append(lab.run("common.enqueue_singly", count=lab.size(600)))
        bulk.append(lab.run("common.enqueue_in_bulk", count=lab.size(20_000)))
    ratio = median(bulk) / median(single)
    yield Figure("enqueue_many", median(bulk), "jobs/s")
    yield Figure("enqueue_many against single enqueues", ratio, "x", ("at least", 20))


def bulk(lab: Lab) -> Iterator[Figure]:
    plain, together = [], []
    for _ in lab.rounds():
        plain.append(lab.run("common.drain", handler="insert", count=lab.backlog("insert")))
        with lab.site() as site:
            rate = site.using(BENCH_MODULE="bulk").run("jobs.drain_bulk", count=lab.size(100_000))
        together.append(rate)
    for label, rates in (("One insert a job", plain), ("Atomic bulk jobs of 500", together)):
        yield Figure(f"{label} ({' '.join(map(number, rates))})", median(rates), "rows/s")
    ratio = median(together) / median(plain)
    yield Figure("Bulk jobs against one insert a job", ratio, "x", ("at least", 5))


def million(lab: Lab) -> Iterator[Figure]:
    crowded = partial(_drain, lab, lab.shared(_large_site))
    return _against_empty_table(lab, {"A million finished, a million future": crowded})


def admin(lab: Lab) -> Iterator[Figure]:
    pages = lab.shared(_large_site).run("admin.open_pages", times=len(lab.rounds()))
    for page, milliseconds in pages.items():
        yield Figure(f"Admin: {page}", milliseconds, "ms", ("under", 1000))


def admin_in_trouble(lab: Lab) -> Iterator[Figure]:
    count = lab.size(1_000_000)
    for state in ("due", "held", "dead"):
        with lab.site() as site:
            site.run("fill.trouble", state=state, count=count)
            pages = site.run("admin.open_pages", times=len(lab.rounds()))
        page = max(pages, key=pages.get)
        yield Figure(f"Admin, {count:,} {state}: {page}", pages[page], "ms", ("under", 1000))


def unserved(lab: Lab) -> Iterator[Figure]:
    with lab.site() as names, lab.site() as queues:
        names.run("fill.other_name", count=lab.size(200_000))
        queues.run("fill.other_queue", count=lab.size(200_000))
        variants = {
            "Behind an unknown name": partial(_drain, lab, names),
            "Behind another queue": partial(_drain, lab, queues, ["--queues=default"]),
        }
        yield from _against_empty_table(lab, variants)


def tenfold(lab: Lab) -> Iterator[Figure]:
    variants = {"Ten times the backlog": lambda: lab.shared(_long_run)["rate"]}
    return _against_empty_table(lab, variants)


def memory(lab: Lab) -> Iterator[Figure]:
    short, long = lab.backlog(), 10 * lab.backlog()
    # A query log fills within the long run's first tenth, so only the short run can show it.
    plain = {short: lab.run("jobs.drain_watching_memory", count=short), long: lab.shared(_long_run)}
    for count, run in plain.items():
        yield from _memory(f"{count:,} jobs", run["megabytes"])
        with lab.site() as site:
            debug = site.using(BENCH_DEBUG="1").run("jobs.drain_watching_memory", count=count)
        yield from _memory(f"{count:,} jobs with DEBUG", debug["megabytes"])


def _memory(label: str, megabytes: list[float]) -> Iterator[Figure]:
    yield Figure(f"Peak memory over {label}", max(megabytes), "MB", ("under", 100))
    # The first tenth is left out: that is where threads start and buffers reach their size.
    yield Figure(f"Growth over {label}", megabytes[-1] - megabytes[0], "MB", ("under", 5))


def _long_run(lab: Lab) -> dict[str, Any]:
    return lab.run("jobs.drain_watching_memory", count=10 * lab.backlog())


def _large_site(lab: Lab) -> Site:
    site = lab.cleanup.enter_context(lab.site())
    rows = lab.size(1_000_000)
    site.run("fill.history", finished=rows, future=rows, dead=lab.size(1_000))
    return site


def _drain(lab: Lab, site: Site, options: Sequence[str] = ()) -> float:
    return site.run("common.drain", handler="noop", count=lab.backlog(), options=options)


def _against_empty_table(lab: Lab, variants: Mapping[str, Callable[[], float]]) -> Iterator[Figure]:
    empty = []
    rates: dict[str, list[float]] = {label: [] for label in variants}
    for _ in lab.rounds():
        with lab.site() as site:
            empty.append(_drain(lab, site))
        for label, drain in variants.items():
            rates[label].append(drain())
    yield Figure("Empty table", median(empty), "jobs/s")
    for label, samples in rates.items():
        yield Figure(label, median(samples), "jobs/s")
        yield Figure(f"{label}, against empty", median(samples) / median(empty), "x", KEEPS_PACE)
