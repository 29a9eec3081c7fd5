"""pgqueuer on asyncpg and uvloop. It has only async handlers, so sync ones go to 8 threads."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import django
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager

from tests.bench.systems.base import System

DATABASE = os.environ["BENCH_DATABASE"]
THREADS = 8
# The best of those tried: smaller batches, one connection, or a cap on tasks were no faster.
BATCH = 2000
CONNECTIONS = 4


class Adapter(System):
    worker = [sys.executable, "-m", "tests.bench.systems.pgqueuer"]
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


async def work() -> None:
    from tests.bench.project import handlers

    pool = await asyncpg.create_pool(DATABASE, min_size=CONNECTIONS, max_size=CONNECTIONS)
    manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))
    loop = asyncio.get_running_loop()
    threads = ThreadPoolExecutor(THREADS)

    @manager.entrypoint("noop")
    async def noop(job: Job) -> None:
        await loop.run_in_executor(threads, handlers.noop, int(job.payload))

    @manager.entrypoint("async_noop")
    async def async_noop(job: Job) -> None:
        await handlers.async_noop(int(job.payload))

    @manager.entrypoint("insert")
    async def insert(job: Job) -> None:
        await loop.run_in_executor(threads, handlers.insert, int(job.payload))

    await manager.run(batch_size=BATCH)


if __name__ == "__main__":
    django.setup()
    uvloop.run(work())
