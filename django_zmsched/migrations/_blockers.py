"""Logs whom a migration waits for on PostgreSQL, where one statement may wait for hours."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import Error

from .. import compat, conf
from ..common import threads
from ..common.logs import logger
from ..store import connections
from ..store.vendors.base import rows

#: Seconds for which a change may take before we ask why, and seconds between our looks from then.
_QUIET, _BETWEEN = 1.0, 0.2
# Each of our changes holds this lock on its table or waits for it. So the lock finds the migration
# through a pooler too, and finds an index build that has outlived its client. The text of a query
# is not read, since it may hold secrets.
_BLOCKERS = """
SELECT DISTINCT blocker, xact_start, usename, nullif(application_name, ''), host(client_addr),
    date_trunc('second', now() - xact_start)::text
FROM pg_locks l, unnest(pg_blocking_pids(l.pid)) blocker
LEFT JOIN pg_stat_activity a ON a.pid = blocker
WHERE relation = %s AND mode = 'ShareUpdateExclusiveLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


@contextmanager
def logged(connection: Any, table: str) -> Iterator[None]:
    """Within the block, log each transaction that keeps a change to this table waiting."""
    [(oid,)] = rows(connection, "SELECT to_regclass(%s)::oid", [table])
    done = threading.Event()
    watcher = threads.run_once("blockers", _watch, connection.alias, table, oid, done)
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(alias: str, table: str, oid: int | None, done: threading.Event) -> None:
    if done.wait(_QUIET):
        return
    connection = connections.configured("loop", conf.settings().lease, alias)
    looks: Counter[tuple[int, object]] = Counter()
    try:
        while not done.wait(_BETWEEN):
            with connections.guarded(connection):
                found = rows(connection, _BLOCKERS, [oid])
            for pid, began, *facts in found:
                looks[pid, began] += 1
                if looks[pid, began] == 2:  # One that is seen only once was ordinary, short work.
                    logger.warning("The migration of %s waits for %s", table, _named(pid, *facts))
    except Error as error:
        why = type(error).__name__
        logger.warning("The migration of %s is slow, and cannot ask why: %s", table, why)
    finally:
        compat.discard(connection)


def _named(pid: int, *facts: str | None) -> str:
    if pid == 0:
        return "a prepared transaction; see pg_prepared_xacts"
    labels = ('role "%s"', 'application "%s"', "client %s", "open for %s")
    known = [label % fact for label, fact in zip(labels, facts, strict=True) if fact]
    return ", ".join([f"the transaction of pid {pid}", *known])
