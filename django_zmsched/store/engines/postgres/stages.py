"""PostgreSQL's statements that make jobs ready when their time comes or their limit allows."""

from ....models import LimitKey
from ..sql import JOB
from .fragments import IN_LINE, NOW, REQUEST_ADMISSION, first_of_each, pending, still

_LATER = pending("later")

#: Finds the (queue, priority) pairs that have due jobs. It examines at most `most` pairs, since a
#: project may give every job a priority of its own.
DUE_LINES = f"""
WITH RECURSIVE {first_of_each("line", _LATER, "queue, priority", "next_attempt_at")}
SELECT queue, priority FROM (SELECT * FROM line LIMIT %(most)s) line WHERE next_attempt_at <= {NOW}
"""


def _promote(which: str) -> str:
    return f"""
WITH promoted AS (
    UPDATE {JOB} SET stage = CASE WHEN limit_key IS NULL THEN 'ready' ELSE 'held' END
    WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {_LATER} AND next_attempt_at <= {NOW} {which}
        LIMIT %(most)s FOR UPDATE SKIP LOCKED
    ))
    RETURNING limit_key
), requested AS ({REQUEST_ADMISSION} FROM promoted WHERE limit_key IS NOT NULL)
SELECT count(*) FROM promoted
"""


PROMOTE_BY_TIME = _promote("ORDER BY next_attempt_at")
# Only the index by queue and priority matches this ORDER BY. That makes the planner use it, and not
# scan the jobs of other queues.
PROMOTE_IN_LINE = _promote(
    "AND queue = %(queue)s AND priority = %(priority)s ORDER BY next_attempt_at, id"
)


def let_through(rooms: str, *, ordered: bool) -> str:
    """Return an UPDATE that makes jobs ready which a limit has held back.

    `rooms` is a query with the columns `limit_key` and `wanted`, the most jobs to make ready.
    """
    own = f"{JOB} WHERE limit_key = room.limit_key AND state = 'pending'"
    # `state` and `limit_key` are compared as one concatenated string. No index matches that, so the
    # planner has to find the job by its primary key.
    begun = f"""SELECT id FROM {JOB}
        WHERE id = (SELECT holder_id FROM {LimitKey._meta.db_table} WHERE key = room.limit_key)
        AND state || limit_key = 'pending' || room.limit_key AND checkpoints IS NOT NULL"""
    first = f"SELECT coalesce(({begun}), (SELECT id FROM {own} ORDER BY due_at, id LIMIT 1))"
    line = (
        f"{JOB} WHERE id = ({first}) AND {still('held')}"
        if ordered
        else f"{own} AND stage = 'held' ORDER BY {IN_LINE}"
    )
    return f"""
    UPDATE {JOB} SET stage = 'ready' WHERE ctid = ANY(ARRAY(
        SELECT head.ctid FROM ({rooms}) room, LATERAL (
            SELECT ctid FROM {line} LIMIT room.wanted FOR UPDATE SKIP LOCKED
        ) head
    ))
    RETURNING limit_key, id"""


def admit(*, ordered: bool) -> str:
    """Return SQL that lets jobs through a limit. `wanted` maps limit keys to counts, in JSON."""
    rooms = "SELECT key AS limit_key, value::int AS wanted FROM json_each_text(%(wanted)s::json)"
    return f"""WITH admitted AS ({let_through(rooms, ordered=ordered)})
        SELECT limit_key, replace(id::text, '-', '') FROM admitted"""
