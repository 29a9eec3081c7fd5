"""Whether the queue stays flat while an old snapshot keeps the database from removing dead rows."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from tests.bench.lab import Lab, Site
from tests.bench.report import Figure
from tests.bench.scenarios import shaped
from tests.bench.systems import OURS, RIVAL
from tests.support.servers import MariaDB

#: The most jobs that the rival is given to pass, since it slows down so much.
RIVAL_PASSES = 300_000
ONE_BACKLOG = {OURS: 300_000, RIVAL: 100_000}
#: For each kind of job: its label, how many are timed, and how many pass under the snapshot.
FEATURES = {
    "many-keys": ("running=2 over 1,000 keys", 10_000, 50_000),
    "one-key": ("running=2 under one key", 1500, 20_000),
    "rate": ("A high rate under one key", 5000, 50_000),
    "dates": ("Dates", 10_000, 50_000),
    "workflows": ("Workflows", 500, 5000),
}
#: For each measure: its label, its unit, and our target for the ratio of after to before.
MEASURES = {
    "busy_server": ("server's CPU at 200 a second", "ms a job", ("at most", 1.5)),
    "busy_sessions": ("of that, in sessions", "ms a job", None),
    "idle_server": ("server's CPU when idle", "% of core", None),
    "idle_sessions": ("of that, in sessions", "% of core", None),
    "rate": ("drain", "jobs/s", ("at least", 0.6)),
}
IDLE_TARGET = ("at most", 2)
NAMES = 40


def snapshot(lab: Lab) -> Iterator[Figure]:
    passed = lab.passed or 1_000_000
    # Autovacuum returns once a minute to the rows that it may not remove, so measure whole minutes.
    idle = max(2, round(60 * lab.scale))
    cpu = {"server": lab.postgres.pid, "singly": lab.size(12_000), "idle": idle}
    for system in shaped.with_rival(lab):
        load = {
            "passed": lab.size(passed if system == OURS else min(passed, RIVAL_PASSES)),
            "pass_within": 900 if system == OURS else 300,
            "backlog": lab.size(50_000),
            "drain_within": 120,
        }
        runs = [
            shaped.run(lab, "snapshots.mixed", system, NAMES, cpu=cpu, **load)
            for _ in lab.rounds(1)
        ]
        yield from before_and_after(system, runs, load["passed"], targets=system == OURS)
        yield from _one_backlog(lab, system)


def briefly(lab: Lab) -> Iterator[Figure]:
    """Measure only the drain, once, with time limits that suit the quick run."""
    passed = lab.size(lab.passed or 300_000)
    for system in shaped.with_rival(lab):
        load = {"passed": passed, "backlog": lab.size(25_000), "drain_within": 15}
        within = 100 if system == OURS else 50
        run = shaped.run(lab, "snapshots.mixed", system, NAMES, pass_within=within, **load)
        yield from before_and_after(system, [run], passed, targets=system == OURS)


def features(lab: Lab) -> Iterator[Figure]:
    for kind, (label, backlog, passed) in FEATURES.items():
        load = {"backlog": lab.size(backlog), "passed": lab.size(passed)}
        runs = []
        for _ in lab.rounds(1):
            with lab.site() as plain:
                site = plain.using(BENCH_MODULE="features")
                runs.append(
                    site.run(
                        "snapshots.feature", kind=kind, pass_within=240, drain_within=60, **load
                    )
                )
        yield from before_and_after(label, runs, load["passed"], targets=True)


def mariadb(lab: Lab) -> Iterator[Figure]:
    load = {"backlog": lab.size(15_000), "passed": lab.size(lab.passed or 100_000)}
    runs = []
    for _ in lab.rounds(1):
        with MariaDB(durable=True) as server:
            site = Site(OURS, server.url).using(BENCH_MODULE="shaped", BENCH_NAMES=str(NAMES))
            site.run("common.install")
            runs.append(site.run("snapshots.mixed", pass_within=600, drain_within=120, **load))
    yield from before_and_after("MariaDB", runs, load["passed"], targets=False)


def before_and_after(
    name: str, runs: Sequence[dict[str, Any]], asked: int, *, targets: bool
) -> Iterator[Figure]:
    passed = min(run["passed"] for run in runs)
    if passed < asked:
        short = ("at least", asked) if targets else None
        yield Figure(f"{name}: passed within the time limit, of {asked:,}", passed, "jobs", short)
    for key, (label, unit, target) in MEASURES.items():
        if key not in runs[0]["before"]:
            continue
        before, after = (median(run[when][key] for run in runs) for when in ("before", "after"))
        title, notes = f"{name}: {label}", {"before": "", "after": ""}
        if key == "rate":
            title += f" of {runs[0]['before']['of']:,}"
            notes = {when: _shortfall([run[when] for run in runs]) for when in notes}
        bound = IDLE_TARGET if targets and key == "idle_server" else None
        yield Figure(f"{title}, before{notes['before']}", before, unit)
        yield Figure(f"{title}, after {passed:,}{notes['after']}", after, unit, bound)
        if target and before:
            ratio = after / before
            yield Figure(f"{title}, against before", ratio, "x", target if targets else None)


def _one_backlog(lab: Lab, system: str) -> Iterator[Figure]:
    count = lab.size(ONE_BACKLOG[system])
    for held, label in ((False, "with no snapshot"), (True, "under a snapshot")):
        load = {"count": count, "within": 120, "held": held}
        runs = [
            shaped.run(lab, "snapshots.one_backlog", system, NAMES, **load) for _ in lab.rounds(1)
        ]
        title = f"{system}: {count:,} as one backlog, {label}{_shortfall(runs)}"
        yield Figure(title, median(run["seconds"] for run in runs), "s")


def _shortfall(drains: Sequence[dict[str, Any]]) -> str:
    ran = min(each["ran"] for each in drains)
    return f" (stopped at {ran:,})" if ran < drains[0]["of"] else ""
