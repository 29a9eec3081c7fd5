"""Renders a meter's snapshot and the database's gauges in Prometheus's text format."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from django.db import Error

from ... import compat, conf
from ...common import extras, threads
from ...common.logs import logger
from ...store import connections, snapshots
from ...store.bookmarks import horizon
from ...store.jobs import gauges
from ...store.vendors.state import state_of
from ..meter import BOUNDS

with extras.required("prometheus", "/metrics"):
    from prometheus_client import generate_latest
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
#: A scrape waits this many seconds for the database.
PATIENCE = 2.0

#: Maps the meter's name for a series to the metric's name, its help text and its labels.
_COUNTERS = {
    "jobs": ("attempts", "Claims on jobs that ended, by outcome.", ["name", "outcome"]),
    "runs": ("schedule_runs", "Runs of schedules that ended, by outcome.", ["name", "outcome"]),
    "skips": ("schedule_skips", "Instants that did not run here.", ["name", "reason"]),
    "leases_lost": ("leases_lost", "Leases lost in the middle of a run.", ["name"]),
    "publishes": ("publishes", "Messages offered to a broker.", ["queue", "outcome"]),
}
_HISTOGRAMS = {
    "due_lag": ("due_lag_seconds", "From due to claimed, of first attempts.", ["name"]),
    "send_lag": ("send_lag_seconds", "From due to done, with any retries.", ["name"]),
    "run": ("run_seconds", "Time in the handler of a job.", ["name"]),
    "enqueue_lag": ("enqueue_lag_seconds", "From due to published.", ["queue"]),
}
_GAUGES = {
    "oldest_due_seconds": "How long the oldest due job has waited for a claim.",
    "stale_claims": "Running jobs whose replica has stopped beating.",
    "unpublished_claims": "Jobs that a relay has claimed and not yet published.",
    "published_jobs": "Jobs that are published and not yet picked up.",
}
_QUEUE_GAUGES = {
    "queue_due_jobs": f"Due jobs that wait for a claim, up to {gauges.MOST_COUNTED:,}.",
    "queue_oldest_due_seconds": "How long the queue's oldest due job has waited for a claim.",
}


class _Reader:
    """Reads the gauges. Concurrent scrapes share one read, so none pile up on a hung database."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reading: Future[gauges.Gauges | None] | None = None
        #: Each scrape has a new connection, so the bookmarks are kept here.
        self._bookmarks: dict[Any, Any] = {}

    def read(self) -> gauges.Gauges | None:
        with self._lock:
            if self._reading is None or self._reading.done():
                self._reading = Future()
                threads.run_once("gauges", self._ask, self._reading)
            reading = self._reading
        try:
            return reading.result(PATIENCE)
        except TimeoutError:
            return None

    def _ask(self, reading: Future[gauges.Gauges | None]) -> None:
        connection, found = connections.install("loop", conf.settings().lease), None
        try:
            with connections.guarded(connection):
                horizon.check()
                state_of(connection).bookmarks = self._bookmarks
                found = gauges.read()
        except Error as error:
            logger.debug("The gauges could not be read: %s", type(error).__name__)
        finally:
            compat.discard(connection)
            reading.set_result(found)


_reader = _Reader()


@dataclass(eq=False)
class _Scrape:
    snapshot: dict[str, Any]
    uptime: float

    def collect(self) -> Iterator[Metric]:
        text = "How long ago the counters started from zero."
        yield GaugeMetricFamily("zmsched_uptime_seconds", text, self.uptime)
        for key, (name, text, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"zmsched_{name}", text, labels=labels)
            for values, count in self._series("counts", key):
                counter.add_metric(values, count)
            yield counter
        bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        for key, (name, text, labels) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"zmsched_{name}", text, labels=labels)
            for values, (*counts, total) in self._series("histograms", key):
                histogram.add_metric(values, [*zip(bounds, accumulate(counts), strict=True)], total)
            yield histogram
        found = _reader.read()
        text = "Whether the database answered this scrape."
        yield GaugeMetricFamily("zmsched_database_up", text, found is not None)
        # If the database did not answer, omit its gauges, since a zero would look like good news.
        for name, text in _GAUGES.items() if found else ():
            yield GaugeMetricFamily(f"zmsched_{name}", text, getattr(found, name))
        for name, text in _QUEUE_GAUGES.items() if found else ():
            gauge = GaugeMetricFamily(f"zmsched_{name}", text, labels=["queue"])
            for queue, value in getattr(found, name).items():
                gauge.add_metric([queue], value)
            yield gauge
        yield from _oldest_snapshot(found.oldest_snapshot) if found else ()

    def _series(self, kind: str, key: str) -> list[tuple[list[str], Any]]:
        return [(labels, value) for (name, *labels), value in self.snapshot[kind] if name == key]


def _oldest_snapshot(found: snapshots.Snapshot | None) -> Iterator[Metric]:
    text = "How long a snapshot has held vacuum back, once that is a minute."
    yield GaugeMetricFamily("zmsched_oldest_snapshot_seconds", text, found.seconds if found else 0)
    labels = found.labels() if found else {}
    whose = GaugeMetricFamily("zmsched_oldest_snapshot_info", "Whose it is.", labels=[*labels])
    if found:
        whose.add_metric([*labels.values()], 1)
    yield whose


def render(snapshot: dict[str, Any], uptime: float = 0) -> str:
    return generate_latest(_Scrape(snapshot, uptime)).decode()
