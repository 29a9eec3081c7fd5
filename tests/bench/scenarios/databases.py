"""Figures away from the tuned path. They have no targets."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tests.bench.lab import Lab, Site
from tests.bench.report import Figure
from tests.bench.systems import OURS
from tests.support.servers import MariaDB, PgBouncer


def pgbouncer(lab: Lab) -> Iterator[Figure]:
    with lab.site() as site, PgBouncer(site.database) as pooler:
        yield from _latency(lab, replace(site, database=pooler.url), "PgBouncer (no LISTEN)")


def sqlite(lab: Lab) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="zmsched-sqlite-") as directory:
        yield from _survey(lab, Site(OURS, f"sqlite://{Path(directory, 'db')}"), "SQLite (WAL)")


def mariadb(lab: Lab) -> Iterator[Figure]:
    with MariaDB(durable=True) as server:
        yield from _survey(lab, Site(OURS, server.url), "MariaDB")


def _survey(lab: Lab, site: Site, name: str) -> Iterator[Figure]:
    site.run("common.install")
    noop = site.run("common.drain", handler="noop", count=lab.size(15_000))
    yield Figure(f"{name}: sync no-op", noop, "jobs/s")
    insert = site.run("common.drain", handler="insert", count=lab.size(2_000))
    yield Figure(f"{name}: one ORM insert", insert, "jobs/s")
    yield from _latency(lab, site, name)
    enqueues = site.run("common.enqueue_singly", count=lab.size(600))
    yield Figure(f"{name}: single enqueues", enqueues, "jobs/s")


def _latency(lab: Lab, site: Site, name: str) -> Iterator[Figure]:
    delay = site.run("common.latency", count=lab.size(60))
    yield Figure(f"{name}: enqueue to start, median", delay["median"], "ms")
    yield Figure(f"{name}: enqueue to start, worst", delay["worst"], "ms")
