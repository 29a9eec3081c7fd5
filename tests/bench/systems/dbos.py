"""DBOS, with a queue that it polls every 10 ms and that runs up to 32 workflows at a time."""

import os
import sys
import threading

import django
from dbos import DBOS, DBOSClient

from tests.bench.systems.base import System

URL = os.environ["BENCH_DATABASE"].replace("postgres:", "postgresql:")


@DBOS.step(name="step")
def step(n: int, inserts: bool) -> None:
    from tests.bench.project import handlers

    handlers.step(n, inserts)


@DBOS.workflow(name="flow")
def flow(n: int, inserts: bool) -> None:
    from tests.bench.project import handlers

    handlers.noop(n)
    for _ in range(handlers.STEPS):
        step(n, inserts)


def launch() -> None:
    DBOS(config={"name": "bench", "system_database_url": URL, "application_version": "1"})
    DBOS.launch()
    DBOS.register_queue("flows", worker_concurrency=32, polling_interval_sec=0.01)


class Adapter(System):
    worker = [sys.executable, "-m", __name__]
    rows = {
        "running": "dbos.workflow_status WHERE status <> 'SUCCESS'",
        "done": "dbos.workflow_status WHERE status = 'SUCCESS'",
    }

    def install(self) -> None:
        super().install()
        launch()
        DBOS.destroy()

    def enqueue(self, handler: str, n: int) -> None:
        raise NotImplementedError

    def enqueue_flows(self, count: int, inserts: bool) -> None:
        client = DBOSClient(system_database_url=URL)
        for n in range(count):
            client.enqueue({"workflow_name": "flow", "queue_name": "flows"}, n, inserts)
        client.destroy()


if __name__ == "__main__":
    django.setup()
    launch()
    threading.Event().wait()
