"""Many tenants on one queue: fair keys, several limits and debounce."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from tests.bench.lab import Lab
from tests.bench.report import Figure, number
from tests.bench.scenarios import snapshots

#: A load is a kind of job, how many keys it has, and how many jobs.
Load = tuple[str, int, int]
#: For each kind under an old snapshot: its label, its keys, and how many are timed and pass.
UNDER_SNAPSHOT = [
    ("fair", "1,000 fair keys", 1000, 30_000, 300_000),
    ("fair", "A fair key for each job", 10**9, 30_000, 100_000),
    ("own_and_roomy", "Two limits over 1,000 keys", 1000, 10_000, 50_000),
    ("own_and_full", "The same, with the shared one full", 1000, 2000, 20_000),
    ("debounced", "Debounced jobs", 0, 5000, 30_000),
]


def _run(lab: Lab, trial: str, **arguments: object) -> Any:
    with lab.site() as site:
        return site.using(BENCH_MODULE="tenants").run(f"tenants.{trial}", **arguments)


def _in_turns(
    lab: Lab, loads: dict[str, Load], pairs: dict[tuple[str, str], float]
) -> Iterator[Figure]:
    """Run the loads in turns. Each pair has the share of the second's rate that the first needs."""
    rates = defaultdict(list)
    for _ in lab.rounds():
        for label, (kind, keys, count) in loads.items():
            rates[label].append(_run(lab, "drain", kind=kind, keys=keys, count=lab.size(count)))
    for label, each in rates.items():
        yield Figure(f"{label} ({' '.join(map(number, each))})", median(each), "jobs/s")
    for (label, other), share in pairs.items():
        ratio = median(a / b for a, b in zip(rates[label], rates[other], strict=True))
        yield Figure(f"{label}, against {other.lower()}", ratio, "x", ("at least", share))


def fair(lab: Lab) -> Iterator[Figure]:
    count = lab.size(100_000)
    found = _run(lab, "behind_one_key", kind="slow_fair", count=count)
    label = f"Behind {count:,} jobs of one key, another's"
    yield Figure(f"{label} at the median", found["median"], "ms")
    yield Figure(f"{label} at worst", found["worst"], "ms", ("under", 1000))
    yield Figure("The big key's share of the slots, alone", found["share"], "x", ("at least", 0.9))
    loads = {
        "Plain": ("plain", 1, 100_000),
        "1,000 keys": ("fair", 1000, 100_000),
        "100,000 keys": ("fair", 100_000, 100_000),
    }
    yield from _in_turns(
        lab, loads, {("1,000 keys", "Plain"): 0.5, ("100,000 keys", "1,000 keys"): 0.5}
    )


def several_limits(lab: Lab) -> Iterator[Figure]:
    count = lab.size(100_000)
    found = _run(lab, "behind_one_key", kind="held", count=count)
    label = f"Beside a full key with {count:,} jobs, another's"
    yield Figure(f"{label} at the median", found["median"], "ms", ("under", 100))
    yield Figure(f"{label} at worst", found["worst"], "ms", ("under", 1000))
    loads = {
        "1,000 keys": ("own", 1000, 20_000),
        "And a roomy limit": ("own_and_roomy", 1000, 20_000),
        "1,000 keys, each with a rate": ("metered", 1000, 20_000),
        "And a rate": ("own_and_rate", 1000, 20_000),
        "One key": ("own", 1, 1500),
        "One key and a roomy limit": ("own_and_roomy", 1, 1500),
        "running=8": ("full", 1, 4000),
        "1,000 keys and running=8": ("own_and_full", 1000, 4000),
        "A key for each job and running=8, over 20 fair keys": ("paged", 20, 4000),
    }
    pairs = [
        ("And a roomy limit", "1,000 keys"),
        ("And a rate", "1,000 keys"),
        ("And a rate", "1,000 keys, each with a rate"),
        ("One key and a roomy limit", "One key"),
        ("1,000 keys and running=8", "running=8"),
    ]
    yield from _in_turns(lab, loads, dict.fromkeys(pairs, 0.5))


def debounce(lab: Lab) -> Iterator[Figure]:
    rates = _run(lab, "enqueue_singly", count=lab.size(2000))
    for key in ("new", "repeated"):
        rate, keyed = rates[f"debounce_key {key}"], rates[f"dedupe_key {key}"]
        yield Figure(f"Debounced enqueues, {key} key", rate, "a second")
        yield Figure("Their time against deduped ones", keyed / rate, "x", ("at most", 1.5))
    rate = _run(lab, "eight_callers", each=lab.size(500))
    yield Figure("8 callers on one key; no deadlock, and the last call ran last", rate, "a second")


def under_snapshot(lab: Lab) -> Iterator[Figure]:
    for kind, label, keys, backlog, passed in UNDER_SNAPSHOT:
        load = {
            "kind": kind,
            "keys": keys,
            "backlog": lab.size(backlog),
            "passed": lab.size(passed),
        }
        runs = [_run(lab, "under_snapshot", **load) for _ in lab.rounds(1)]
        yield from snapshots.before_and_after(label, runs, lab.size(passed), targets=True)
