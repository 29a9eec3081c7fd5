from procrastinate.contrib.django import app

from tests.bench.project import handlers
from tests.bench.systems.base import MANAGE, System

TASKS = {
    name: app.task(name=name)(getattr(handlers, name)) for name in ("noop", "async_noop", "insert")
}


class Adapter(System):
    worker = [*MANAGE, "procrastinate", "worker", "--concurrency=8"]
    rows = {
        "waiting": "procrastinate_jobs WHERE status = 'todo'",
        "running": "procrastinate_jobs WHERE status = 'doing'",
        "done": "procrastinate_jobs WHERE status = 'succeeded'",
    }

    def enqueue(self, handler: str, n: int) -> None:
        TASKS[handler].defer(n=n)

    def enqueue_many(self, handler: str, jobs: range) -> None:
        TASKS[handler].batch_defer(*({"n": n} for n in jobs))
