"""Sums the counts that replicas record each minute, for the throughput, failure and lag charts."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from ..models import Sample
from ..store import db
from . import words

#: For each period that a chart can show, its number of points and the time that each covers.
PERIODS = {"hour": (60, timedelta(minutes=1)), "day": (72, timedelta(minutes=20))}


@dataclass
class Point:
    at: datetime
    done: int = 0
    failed: int = 0
    lags: Counter[str] = field(default_factory=Counter)

    def add(self, done: int, failed: int, lags: dict[str, int]) -> None:
        self.done += done
        self.failed += failed
        self.lags.update(lags)

    def lag(self, percentile: int) -> float | None:
        return words.percentile(self.lags, percentile)


def over(period: str, now: datetime) -> tuple[list[Point], Point]:
    """Return the period's points, oldest first, and one more point that is their sum."""
    count, step = PERIODS[period]
    start = now - timedelta(seconds=now.timestamp() % step.total_seconds()) - step * (count - 1)
    start = (start + timedelta(seconds=1)).replace(second=0, microsecond=0)
    points, total = [Point(start + step * n) for n in range(count)], Point(start)
    samples = db.rows(Sample).filter(minute__gte=start, minute__lte=now)
    for minute, done, failed, lags in samples.values_list("minute", "done", "failed", "lags"):
        points[(minute - start) // step].add(done, failed, lags)
    for point in points:
        total.add(point.done, point.failed, point.lags)
    return points, total
