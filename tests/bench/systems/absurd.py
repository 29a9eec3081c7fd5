"""Absurd on eight threads, each with a connection of its own."""

import os
import sys
import threading
from typing import Any

import django
from absurd_sdk import Absurd
from django.db import connection

from tests.bench.systems.base import System

URL = os.environ["BENCH_DATABASE"]


def flow(params: dict[str, Any], ctx: Any) -> None:
    from tests.bench.project import handlers

    handlers.noop(params["n"])
    for _ in range(handlers.STEPS):
        ctx.step("step", lambda: handlers.step(**params))


def client() -> Absurd:
    (app := Absurd(URL)).register_task("flow")(flow)
    return app


class Adapter(System):
    worker = [sys.executable, "-m", __name__]
    rows = {
        "running": "absurd.t_default WHERE state <> 'completed'",
        "done": "absurd.t_default WHERE state = 'completed'",
    }

    def install(self) -> None:
        from absurdctl import BUNDLED_SCHEMA_SQL

        super().install()
        connection.cursor().execute(BUNDLED_SCHEMA_SQL)
        client().create_queue()

    def enqueue(self, handler: str, n: int) -> None:
        raise NotImplementedError

    def enqueue_flows(self, count: int, inserts: bool) -> None:
        app = client()
        for n in range(count):
            app.spawn("flow", {"n": n, "inserts": inserts})


if __name__ == "__main__":
    django.setup()
    for _ in range(8):
        threading.Thread(target=client().start_worker, kwargs={"batch_size": 10}).start()
