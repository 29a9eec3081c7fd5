"""The write-ahead log and the disk that a job costs, beside the rival's."""

from collections.abc import Iterator
from statistics import median

from tests.bench.lab import Lab
from tests.bench.report import Figure
from tests.bench.scenarios.shaped import with_rival
from tests.bench.systems import OURS, RIVAL

#: For each way to enqueue: how many jobs, and the most bytes of log and of disk for one of ours.
LOADS = {
    "in bulk": (50_000, {"log": 1450, "disk": 720}),
    "singly": (4000, {"log": 1450, "disk": 720}),
}
LABELS = {"log": "Log written", "disk": "Disk kept"}


def log(lab: Lab) -> Iterator[Figure]:
    for way, (count, most) in LOADS.items():
        load = {"count": lab.size(count), "singly": way == "singly"}
        runs = {
            system: [lab.run("storage.for_a_job", system, **load) for _ in lab.rounds(1)]
            for system in with_rival(lab)
        }
        for key, label in LABELS.items():
            title = f"{label}, enqueued {way}"
            found = {system: median(run[key] for run in runs[system]) for system in runs}
            for system, size in found.items():
                target = ("at most", most[key]) if system == OURS else None
                yield Figure(f"{title}: {system}", size, "B a job", target)
            if OURS in found and found.get(RIVAL):
                yield Figure(f"{title}, against {RIVAL}", found[OURS] / found[RIVAL], "x")
