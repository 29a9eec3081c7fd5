"""The comparison with other systems."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from tests.bench import chart
from tests.bench.lab import Lab, TrialError
from tests.bench.report import Figure, number, table
from tests.bench.systems import BACKLOGS, OURS, RIVAL

TITLES = {
    "noop": "Sync no-op, jobs/s",
    "async_noop": "Async no-op, jobs/s",
    "insert": "One ORM insert, jobs/s",
    "atomic_insert": "Atomic insert, jobs/s",
    "latency": "Enqueue to start, ms",
    "enqueue": "Single enqueues, jobs/s",
    "names": "200 names mixed, jobs/s",
    "failures": "Every job raises, jobs/s",
    "waits": "Async waits of 1 s, jobs/s",
    "waits-memory": "Memory for those waits, MB",
    "trickle": "CPU at 200 jobs a second, ms a job",
}
CHARTED = ("noop", "async_noop", "insert", "latency", "enqueue")
AGAINST_RIVAL = {
    "noop": ("at least", 3),
    "async_noop": ("at least", 1.5),
    "insert": ("at least", 1.2),
    "latency": ("at most", 1.2),
    "enqueue": ("at least", 1),
    "names": ("at least", 3),
    "failures": ("at least", 2),
    "waits": ("at least", 1.1),
    "waits-memory": ("at most", 1),
    "trickle": ("at most", 0.8),
}


def _medians(lab: Lab) -> dict[str, dict[str, float]]:
    """By measure and system; filled by the scenarios below, for the table and the chart."""
    return {}


def throughput(lab: Lab) -> Iterator[Figure]:
    def drain(handler: str, system: str) -> float:
        with lab.site(system) as site:
            tuned = site.using(BENCH_BATCH="500") if handler == "insert" else site
            return tuned.run("common.drain", handler=handler, count=lab.backlog(handler, system))

    failures: list[TrialError] = []
    for handler in BACKLOGS[OURS]:
        able = [system for system in lab.systems if handler in BACKLOGS[system]]
        try:
            yield from compare(lab, handler, able, partial(drain, handler))
        except TrialError as error:
            failures.append(error)
    medians = lab.shared(_medians)
    plain, atomic = (medians[handler].get(OURS) for handler in ("insert", "atomic_insert"))
    if plain and atomic:
        yield Figure("Atomic insert against plain", atomic / plain, "x", ("at least", 0.65))
    raise_any(failures)


def latency(lab: Lab) -> Iterator[Figure]:
    def median(system: str) -> float:
        return lab.run("common.latency", system, count=lab.size(40))["median"]

    return compare(lab, "latency", lab.systems, median)


def enqueue(lab: Lab) -> Iterator[Figure]:
    rate = partial(lab.run, "common.enqueue_singly", count=lab.size(600))
    return compare(lab, "enqueue", lab.systems, rate)


def compare(
    lab: Lab, measure: str, systems: list[str], trial: Callable[[str], float]
) -> Iterator[Figure]:
    samples = defaultdict(list)
    failures = {}
    for turn in lab.rounds():
        # Systems take turns, in changing order, so that a slow minute falls on all alike.
        for system in reversed(systems) if turn % 2 else systems:
            if system not in failures:
                try:
                    samples[system].append(trial(system))
                except TrialError as error:
                    failures[system] = error
    medians = {name: statistics.median(samples[name]) for name in systems if name not in failures}
    lab.shared(_medians)[measure] = medians
    title, _, unit = TITLES[measure].partition(", ")
    for system, median in medians.items():
        runs = " ".join(map(number, samples[system]))
        yield Figure(f"{title}: {system} ({runs})", median, unit)
    if OURS in medians and RIVAL in medians:
        ratio = medians[OURS] / medians[RIVAL]
        yield Figure(f"{title} against {RIVAL}", ratio, "x", AGAINST_RIVAL[measure])
    raise_any(list(failures.values()))


def raise_any(failures: list[TrialError]) -> None:
    if failures:
        raise TrialError("\n".join(map(str, failures)))


def summarize(lab: Lab) -> None:
    """Print the table and draw the chart of whatever was compared."""
    columns = {TITLES[name]: values for name, values in lab.shared(_medians).items() if values}
    if not columns:
        return
    rows = [
        [system, *(number(each[system]) if system in each else "" for each in columns.values())]
        for system in lab.systems
    ]
    print(f"\n{table([['', *columns], *rows])}")
    columns = {TITLES[name]: columns[TITLES[name]] for name in CHARTED if TITLES[name] in columns}
    if columns:
        chart.draw(columns, lab.chart)
        print(f"\nChart: {lab.chart}")
