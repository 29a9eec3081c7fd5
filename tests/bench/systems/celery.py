"""Celery with two processes and late acknowledgements; Redis is the broker and stores results."""

import os
import sys

from celery import Celery
from redis import Redis

from tests.bench.systems.base import System

BROKER = os.environ["BENCH_REDIS"]
RESULTS = BROKER.removesuffix("/0") + "/1"

app = Celery(broker=BROKER, backend=RESULTS)
app.conf.task_acks_late = os.environ.get("BENCH_ACKS", "late") == "late"
# Otherwise Celery closes Django's connection after each task, whatever CONN_MAX_AGE says.
app.conf.CELERY_DB_REUSE_MAX = 1_000_000


@app.task(name="noop")
def noop(n: int) -> None:
    from tests.bench.project import handlers

    handlers.noop(n)


@app.task(name="insert")
def insert(n: int) -> None:
    from tests.bench.project import handlers

    handlers.insert(n)


class Adapter(System):
    worker = [
        *(sys.executable, "-m", "celery", f"--app={__name__}", "worker", "--concurrency=2"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
    ]

    def __init__(self) -> None:
        self._broker = Redis.from_url(BROKER)
        self._results = Redis.from_url(RESULTS)
        # Each trial gets a new database, but they share the Redis server.
        self._broker.flushall()
        self._sent = 0

    def enqueue(self, handler: str, n: int) -> None:
        app.tasks[handler].delay(n)
        self._sent += 1

    def count(self, state: str) -> int:
        if state == "waiting":
            return self._broker.llen("celery")
        if state == "running":
            # A message that is acknowledged early is gone before its result is stored.
            return self._broker.hlen("unacked") or self._sent - self._results.dbsize()
        return self._results.dbsize()
