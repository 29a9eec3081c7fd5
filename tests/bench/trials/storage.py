"""What a job costs PostgreSQL in write-ahead log and in disk."""

import time
from typing import Any

from django.db import connection

from tests.bench.systems.base import System
from tests.bench.trials.common import WARM_UP
from tests.bench.trials.workers import Workers, expect

PER_SECOND = 200
LAST_CHECKPOINT = "SELECT checkpoint_lsn::text FROM pg_control_checkpoint()"


def for_a_job(system: System, count: int, singly: bool) -> dict[str, float]:
    """Return the bytes of log written and of disk kept for a no-op, from its enqueue to its end."""
    jobs = range(WARM_UP, WARM_UP + count)
    # After a checkpoint, the first change to each page logs all of it. So take one now, which puts
    # off the next, and let the warm-up touch the pages that exist.
    _ask("CHECKPOINT")
    checkpoint = _ask(LAST_CHECKPOINT)
    with Workers(system) as workers:
        system.enqueue_many("noop", range(WARM_UP))
        workers.finish(range(WARM_UP))
        disk, start = _disk(system), _ask("SELECT pg_current_wal_lsn()::text")
        if singly:
            began = time.monotonic()
            for index, n in enumerate(jobs):
                time.sleep(max(0, began + index / PER_SECOND - time.monotonic()))
                system.enqueue("noop", n)
        else:
            system.enqueue_many("noop", jobs)
        workers.finish(jobs)
        log = _ask(f"SELECT pg_current_wal_lsn() - '{start}'")
        expect(system.count("done"), jobs.stop, "stored results")
    expect(_ask(LAST_CHECKPOINT), checkpoint, "as the last checkpoint")
    return {"log": float(log) / count, "disk": (_disk(system) - disk) / count}


def _disk(system: System) -> int:
    _ask("VACUUM")
    ours = f"relkind = 'r' AND starts_with(relname, '{system.table_prefix}')"
    return int(_ask(f"SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE {ours}"))


def _ask(sql: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None
