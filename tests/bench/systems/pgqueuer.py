"""pgqueuer on asyncpg and uvloop. It has only async handlers, so sync ones go to 8 threads."""

import argparse
import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import django
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from tests.bench.systems.base import Mixed, System

DATABASE = os.environ["BENCH_DATABASE"]
THREADS = 8
# The best of those tried for no-ops. Where a smaller batch does better, the scenario sets it.
BATCH = int(os.environ.get("BENCH_BATCH", "2000"))
CONNECTIONS = 4


class Adapter(System):
    worker = [sys.executable, "-m", "tests.bench.systems.pgqueuer"]
    table_prefix = "pgqueuer"
    rows = {
        "waiting": "pgqueuer WHERE status = 'queued'",
        "running": "pgqueuer WHERE status = 'picked'",
        "done": "pgqueuer_log WHERE status = 'successful'",
    }

    def __init__(self) -> None:
        self._run = uvloop.new_event_loop().run_until_complete
        self._queries = Queries(AsyncpgDriver(self._run(asyncpg.connect(DATABASE))))

    def install(self) -> None:
        super().install()
        self._run(self._queries.install())

    def enqueue(self, handler: str, n: int) -> None:
        self._run(self._queries.enqueue(handler, b"%d" % n))

    def enqueue_many(self, handler: str, jobs: range) -> None:
        payloads = [b"%d" % n for n in jobs]
        self._run(self._queries.enqueue([handler] * len(jobs), payloads, [0] * len(jobs)))

    def enqueue_mixed(self, jobs: Sequence[Mixed]) -> None:
        """It has no queues."""
        names, numbers, _, priorities = map(list, zip(*jobs, strict=True))
        self._run(self._queries.enqueue(names, [b"%d" % n for n in numbers], priorities))


async def work() -> None:
    from tests.bench.project import handlers

    pool = await asyncpg.create_pool(DATABASE, min_size=CONNECTIONS, max_size=CONNECTIONS)
    manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))
    loop = asyncio.get_running_loop()
    threads = ThreadPoolExecutor(THREADS)

    def in_thread(name: str, handler: Callable[[int], None]) -> None:
        @manager.entrypoint(name)
        async def entrypoint(job: Job) -> None:
            await loop.run_in_executor(threads, handler, int(job.payload))

    def on_loop(name: str, handler: Callable[[int], Awaitable[None]]) -> None:
        @manager.entrypoint(name)
        async def entrypoint(job: Job) -> None:
            await handler(int(job.payload))

    for name in ("noop", "insert", "fail"):
        in_thread(name, getattr(handlers, name))
    for name in ("async_noop", "async_wait"):
        on_loop(name, getattr(handlers, name))
    for n in range(handlers.NAMES):
        in_thread(f"named_{n}", handlers.noop)

    parser = argparse.ArgumentParser()
    parser.add_argument("--concurrency", type=int)
    await manager.run(batch_size=BATCH, max_concurrent_tasks=parser.parse_args().concurrency)


if __name__ == "__main__":
    django.setup()
    uvloop.run(work())
