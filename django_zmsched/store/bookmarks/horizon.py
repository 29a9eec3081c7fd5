"""Finds out whether an old snapshot is open, which is when this process uses bookmarks.

PostgreSQL's "horizon" is the oldest transaction whose changes some snapshot cannot see yet. Vacuum
removes no row that was replaced since then.
"""

import math
import time
from collections import deque

from ...common.logs import logger
from ...models import Replica
from .. import db, faults
from .statements import UNSTAMPING

#: A snapshot counts as old after this many seconds.
OLD = 3.0
#: Bookmarks stay in use for this many seconds after it has gone, so that vacuum can catch up.
LINGER = 120.0
#: Under an old snapshot, a scan that must read dead entries rests this many times its duration.
REST = 2000

# A snapshot counts if it is in this database or on a standby, and a write counts anywhere. Sessions
# with no user are autovacuum's. The server hides `xact_start` if it belongs to another role.
_HOLDERS = f"""
SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
    age(pg_snapshot_xmax(pg_current_snapshot())::xid),
    max(age(held)) FILTER (WHERE since IS NULL),
    extract(epoch FROM now() - min(since))::float8,
    (SELECT coalesce(max(id), 0) FROM {Replica._meta.db_table}),
    EXISTS (SELECT FROM {UNSTAMPING})
FROM (
    SELECT backend_xid, xact_start FROM pg_stat_activity WHERE usesysid IS NOT NULL
    UNION ALL SELECT backend_xmin, xact_start FROM pg_stat_activity
    WHERE usesysid IS NOT NULL AND coalesce(datname = current_database(), true)
    UNION ALL SELECT xmin, NULL FROM pg_replication_slots
    UNION ALL SELECT transaction, prepared FROM pg_prepared_xacts
) holder (held, since) WHERE held IS NOT NULL
"""

#: Goes up each time that bookmarks come into use. Those of an earlier period are worthless.
period = 0
#: The id of the newest replica at the last check.
newest_replica = 0
_held_until = -math.inf
#: The monotonic times of recent checks, each with the id of the transaction that was to come next.
_readings: deque[tuple[float, int]] = deque(maxlen=16)
_has_failed = False


def is_held() -> bool:
    return time.monotonic() < _held_until


def rest_after(began: float) -> float:
    """Return how many seconds to wait before repeating a whole scan, which `began` at that time."""
    return REST * (time.monotonic() - began) if is_held() else 0


def check() -> None:
    """Ask the database whether an old snapshot is open."""
    global _has_failed
    if not (db.vendor().stamp and db.in_loop()):
        return
    try:
        row = db.vendor().row_by_index(db.connection(), _HOLDERS, [])
    except Exception as error:
        if faults.is_outage(error):
            raise
        if not _has_failed:
            logger.warning("Old snapshots will go unnoticed: %s", faults.summary(error))
        _has_failed = True
    else:
        _note(*row)


def _note(
    next_id: int, next_age: int, age: int | None, seconds: float | None, newest: int, mixed: bool
) -> None:
    global period, newest_replica, _held_until
    now, newest_replica = time.monotonic(), newest
    is_old = (seconds or 0) >= OLD
    if age is not None:
        # This holder's start is unknown. It is old if it cannot see what had ended a while ago.
        earlier = [id for at, id in [*_readings] if now - at >= OLD]
        is_old |= next_id - (age - next_age) < (earlier[-1] if earlier else next_id - 1000)
    _readings.append((now, next_id))
    if mixed:
        distrust()
    elif is_old:
        period += not is_held()
        _held_until = now + LINGER


def distrust() -> None:
    """Stop using bookmarks, because some replica writes rows without stamping them."""
    global _held_until
    _held_until = -math.inf
