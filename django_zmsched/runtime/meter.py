"""Counts what a replica has done since it started, for the charts and for /metrics."""

import math
import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from ..common import values
from ..store.samples import Tally

#: The upper bounds, in seconds, of every histogram's buckets. One more bucket takes the rest.
BOUNDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
    *(60, 120, 300, 900, 3600, 21600, 86400),
)
_EVERY_BOUND = (*BOUNDS, math.inf)


class Meter:
    """Counters and histograms, each identified by a tuple of a metric's name and its labels."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, ...]] = Counter()
        #: Each histogram is its buckets' counts, followed by the sum of its values.
        self._histograms: dict[tuple[str, ...], list[float]] = defaultdict(
            lambda: [0] * (len(BOUNDS) + 2)
        )
        #: The sum of all counters. It stands still while the replica has no work.
        self.total = 0
        #: For each job's name, the type of its last error and the id of the job that raised it.
        self.last_errors: dict[str, tuple[str, str]] = {}

    def count(self, *series: str, by: int = 1) -> None:
        with self._lock:
            self._counts[series] += by
            self.total += by

    def count_failure(self, name: str, error_type: str, job_id: str) -> None:
        self.last_errors[name] = values.ascii_only(error_type)[:200], job_id
        self.count("failures", name)

    def observe(self, *series: str, seconds: Iterable[float]) -> None:
        """Add values to a histogram.

        For speed, this sorts the values and then counts a whole bucket's worth at a time.
        """
        ordered, start = sorted(seconds), 0
        with self._lock:
            buckets = self._histograms[series]
            while start < len(ordered):
                bucket = bisect_left(BOUNDS, ordered[start])
                end = bisect_right(ordered, _EVERY_BOUND[bucket], start)
                buckets[bucket] += end - start
                start = end
            buckets[-1] += sum(ordered[bisect_right(ordered, 0) :])

    def snapshot(self) -> dict[str, list[Any]]:
        """Return all series in a form fit for JSON, so that a supervisor can add them up."""
        with self._lock:
            return {
                "counts": [[series, count] for series, count in self._counts.items()],
                "histograms": [[series, [*each]] for series, each in self._histograms.items()],
            }

    def absorb(self, snapshot: dict[str, list[Any]]) -> None:
        with self._lock:
            self._counts.update({tuple(series): count for series, count in snapshot["counts"]})
            for series, buckets in snapshot["histograms"]:
                own = self._histograms[tuple(series)]
                own[:] = map(sum, zip(own, buckets, strict=True))

    def tallies(self) -> dict[str, Tally]:
        """Return the counts for the admin's charts, by job name, since the replica started."""
        tallies: dict[str, Tally] = defaultdict(Counter)
        with self._lock:
            for (metric, *labels), count in self._counts.items():
                if metric == "failures":
                    tallies[labels[0]]["jobs", "failed"] += count
                elif metric == "jobs" and labels[-1] == "done":
                    tallies[labels[0]]["jobs", "done"] += count
            for (metric, name, *_), buckets in self._histograms.items():
                if metric in ("run", "due_lag"):
                    for bound, count in zip([*BOUNDS, "inf"], map(int, buckets), strict=False):
                        tallies[name][metric, str(bound)] += count
        return tallies
