"""Loads shaped like production, each against the rival or against our own plain rate."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

from tests.bench.lab import Lab
from tests.bench.report import Figure, number
from tests.bench.scenarios.peers import compare
from tests.bench.systems import OURS, RIVAL


def run(lab: Lab, trial: str, system: str = OURS, names: int = 0, **arguments: object) -> Any:
    with lab.site(system) as site:
        return site.using(BENCH_MODULE="shaped", BENCH_NAMES=str(names)).run(trial, **arguments)


def with_rival(lab: Lab) -> list[str]:
    return [system for system in lab.systems if system in (OURS, RIVAL)]


def names(lab: Lab) -> Iterator[Figure]:
    def rate(system: str) -> float:
        count = lab.backlog("noop", system)
        return run(lab, "shaped.mixed", system, 200, count=count, queues=1, priorities=1)

    return compare(lab, "names", with_rival(lab), rate)


def failures(lab: Lab) -> Iterator[Figure]:
    def rate(system: str) -> float:
        return run(lab, "shaped.one_handler", system, handler="fail", count=lab.size(5000))["rate"]

    return compare(lab, "failures", with_rival(lab), rate)


def waits(lab: Lab) -> Iterator[Figure]:
    peaks = defaultdict(list)

    def rate(system: str) -> float:
        load = {"handler": "async_wait", "count": lab.size(40_000)}
        found = run(lab, "shaped.one_handler", system, options=["--concurrency=5000"], **load)
        peaks[system].append(found["megabytes"])
        return found["rate"]

    yield from compare(lab, "waits", with_rival(lab), rate)
    yield from compare(lab, "waits-memory", with_rival(lab), lambda system: peaks[system].pop())


def trickle(lab: Lab) -> Iterator[Figure]:
    load = {"count": lab.size(1500), "per_second": 200, "server": lab.postgres.pid}
    cpu = partial(run, lab, "shaped.trickle", names=40, **load)
    return compare(lab, "trickle", with_rival(lab), cpu)


def queues(lab: Lab) -> Iterator[Figure]:
    rate = partial(
        run, lab, "shaped.mixed", names=400, count=lab.backlog(), queues=20, priorities=5
    )
    return against_plain(lab, {"20 queues of 20 names": (rate, 0.5)}, of=min)


def limits(lab: Lab) -> Iterator[Figure]:
    rate = partial(run, lab, "shaped.limited")
    loads = {
        "running=2 over 1,000 keys": (partial(rate, count=lab.size(20_000), keys=1000), 0.2),
        "running=2 under one key": (partial(rate, count=lab.size(1500), keys=1), 0.015),
    }
    return against_plain(lab, loads)


def chain(lab: Lab) -> Iterator[Figure]:
    rate = partial(run, lab, "shaped.chain", count=lab.size(1000))
    return against_plain(lab, {"Each job enqueues the next": (rate, 0.011)})


def dates(lab: Lab) -> Iterator[Figure]:
    rate = partial(run, lab, "shaped.dates", count=lab.size(20_000))
    return against_plain(lab, {"20,000 dates due together": (rate, 0.5)})


def isolation(lab: Lab) -> Iterator[Figure]:
    in_time = ("under", 2)
    count = lab.size(1_000_000)
    for kind, late in run(lab, "isolation.beside_dates", count=count).items():
        yield Figure(f"Behind {count:,} dates, a job of {kind}", late, "s late", in_time)
    count = lab.size(100_000)
    late = run(lab, "isolation.beside_keys", count=count)
    yield Figure(f"Behind {count:,} keys, a job under another limit", late, "s late", in_time)
    count = lab.size(50_000)
    found = run(lab, "isolation.beside_open_batches", batches=count, count=lab.backlog())
    yield Figure(f"Beside {count:,} open batches, a callback", found["callback"], "s late", in_time)
    yield Figure(f"Beside {count:,} open batches, plain jobs", found["rate"], "jobs/s")


def soak(lab: Lab) -> Iterator[Figure]:
    with lab.site() as site:
        brief = site.using(BENCH_MODULE="shaped", BENCH_NAMES="40", BENCH_RETENTION="30")
        thirds = brief.run("soak.run", seconds=lab.size(600), per_second=1000)
    for key, label, unit, flat in (
        ("rate", "Rate", "jobs/s", ("at least", 0.95)),
        ("lag", "Wait at p99", "ms", ("at most", 1.25)),
        ("size", "The table with its indexes", "MB", ("at most", 1.25)),
    ):
        values = [each[key] for each in thirds]
        yield Figure(f"{label}, by thirds ({' '.join(map(number, values))})", values[-1], unit)
        yield Figure(f"{label}, last third against first", values[-1] / values[0], "x", flat)


def against_plain(
    lab: Lab,
    loads: dict[str, tuple[Callable[[], float], float]],
    of: Callable[[list[float]], float] = median,
) -> Iterator[Figure]:
    """Each load has a trial, and the share of the plain rate that it should reach."""
    plain, rates = [], defaultdict(list)
    for _ in lab.rounds():
        plain.append(lab.run("common.drain", handler="noop", count=lab.backlog()))
        for label, (trial, _) in loads.items():
            rates[label].append(trial())
    yield Figure(f"Plain ({' '.join(map(number, plain))})", median(plain), "jobs/s")
    for label, (_, share) in loads.items():
        rate = of(rates[label])
        yield Figure(f"{label} ({' '.join(map(number, rates[label]))})", rate, "jobs/s")
        percent = rate / median(plain) * 100
        yield Figure(f"{label}, against plain", percent, "%", ("at least", share * 100))
