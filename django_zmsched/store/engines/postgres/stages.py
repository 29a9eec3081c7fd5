"""PostgreSQL's statements that make jobs ready when their time comes or their limit allows."""

from ....models import LimitKey, LimitUser
from ...bookmarks import indexes, statements
from ...records import Head
from ..sql import JOB
from .fragments import (
    CLAIMABLE_STAGE,
    IN_LINE,
    NOW,
    REQUEST_ADMISSION,
    STAMP,
    first_of_each,
    pending,
    still,
)

_LATER = pending("later")

#: Finds the (queue, priority) pairs that have due jobs. It examines at most `most` pairs, since a
#: project may give every job a priority of its own.
DUE_LINES = f"""
WITH RECURSIVE {first_of_each("line", _LATER, "queue, priority", "next_attempt_at")}
SELECT queue, priority FROM (SELECT * FROM line LIMIT %(most)s) line WHERE next_attempt_at <= {NOW}
"""


def promoting(locked: str) -> str:
    """Return SQL that promotes jobs. `locked` is a query that must lock them and select `ctid`."""
    return f"""
WITH promoted AS (
    UPDATE {JOB}
    SET stage = CASE WHEN limit_key IS NULL THEN {CLAIMABLE_STAGE} ELSE 'held' END, {STAMP}
    WHERE ctid = ANY(ARRAY({locked}))
    RETURNING limit_key
), requested AS ({REQUEST_ADMISSION} FROM promoted WHERE limit_key IS NOT NULL)
SELECT count(*) FROM promoted
"""


def _promote(which: str) -> str:
    due = f"SELECT ctid FROM {_LATER} AND next_attempt_at <= {NOW} {which}"
    return promoting(f"{due} LIMIT %(most)s FOR UPDATE SKIP LOCKED")


PROMOTE_BY_TIME = _promote("ORDER BY next_attempt_at")
# Only the index by queue and priority matches this ORDER BY. That makes the planner use it, and not
# scan the jobs of other queues.
PROMOTE_IN_LINE = _promote(
    "AND queue = %(queue)s AND priority = %(priority)s ORDER BY next_attempt_at, id"
)


_OWN = f"{JOB} WHERE limit_key = room.limit_key AND state = 'pending'"
_ROOMS = "SELECT key AS limit_key, value::int AS wanted FROM json_each_text(%(wanted)s::json)"
_HEAD = f"-priority AS rank, next_attempt_at, id::text AS hex, {', '.join(Head._fields[3:])}"
_TAKE = "LIMIT room.wanted FOR UPDATE SKIP LOCKED"
#: With bookmarks, the parameter `line` maps each limit key to the spans of its waiting jobs.
LINE_SPANS = "%(line)s::jsonb -> room.limit_key"


def next_in_order(*, by_spans: bool) -> str:
    """Return a query for the id of the next job under the ordered limit key `room.limit_key`."""
    # `state` and `limit_key` are compared as one concatenated string. No index matches that, so the
    # planner has to find the job by its primary key.
    begun = f"""SELECT id FROM {JOB}
        WHERE id = (SELECT holder_id FROM {LimitKey._meta.db_table} WHERE key = room.limit_key)
        AND state || limit_key = 'pending' || room.limit_key AND checkpoints IS NOT NULL"""
    line = f"SELECT id FROM {_OWN} ORDER BY due_at, id"
    if by_spans:
        # A job may have been moved since the look, and none may overtake it. So read new stamps.
        head = statements.within(indexes.ORDERED, LINE_SPANS, "id, due_at", "LIMIT 1")
        written = statements.written_since(JOB, "id, due_at, limit_key, state")
        line = f"""SELECT id FROM (({head} LIMIT 1) UNION ALL
            SELECT id, due_at FROM ({written}) written
            WHERE limit_key = room.limit_key AND state = 'pending') line ORDER BY due_at, id"""
    return f"SELECT coalesce(({begun}), ({line} LIMIT 1))"


def _held(columns: str, *, ordered: bool, by_spans: bool) -> str:
    """Return a query that locks the next `room.wanted` held jobs of the line `room.limit_key`."""
    if ordered:
        first = next_in_order(by_spans=by_spans)
        return f"SELECT {columns} FROM {JOB} WHERE id = ({first}) AND {still('held')} {_TAKE}"
    if by_spans:
        return f"{statements.within(indexes.HELD, LINE_SPANS, columns, _TAKE)} LIMIT room.wanted"
    return f"SELECT {columns} FROM {_OWN} AND stage = 'held' ORDER BY {IN_LINE} {_TAKE}"


def let_through(rooms: str, *, ordered: bool, by_spans: bool) -> str:
    """Return an UPDATE that makes jobs ready which a limit has held back.

    `rooms` is a query with the columns `limit_key` and `wanted`, the most jobs to make ready.
    """
    line = _held("ctid, limit_keys_json" if ordered else "ctid", ordered=ordered, by_spans=by_spans)
    # In an ordered line, a job that needs room under other keys too is left to `limits.sharing`.
    heads = f"({rooms}) room, LATERAL ({line}) head {'WHERE limit_keys_json IS NULL' * ordered}"
    return f"""
    UPDATE {JOB} SET stage = {CLAIMABLE_STAGE}, {STAMP}
    WHERE ctid = ANY(ARRAY(SELECT head.ctid FROM {heads}))
    RETURNING limit_key, id"""


def admit(*, ordered: bool, by_spans: bool) -> str:
    """Return SQL that lets jobs through a limit. `wanted` maps limit keys to counts, in JSON."""
    return f"""WITH admitted AS ({let_through(_ROOMS, ordered=ordered, by_spans=by_spans)})
        SELECT limit_key, replace(id::text, '-', '') FROM admitted"""


def lock_heads(*, ordered: bool, by_spans: bool) -> str:
    line = _held(_HEAD, ordered=ordered, by_spans=by_spans)
    return f"SELECT head.* FROM ({_ROOMS}) room, LATERAL ({line}) head"


def blocked(*, by_spans: bool) -> str:
    line = f"""SELECT {_HEAD} FROM {pending("held")} AND blocked_by = room.limit_key
        ORDER BY priority DESC, blocked_at, id"""
    if by_spans:
        line = statements.within(indexes.BLOCKED, LINE_SPANS, _HEAD, "LIMIT room.wanted")
    return f"SELECT head.* FROM ({_ROOMS}) room, LATERAL ({line} LIMIT room.wanted) head"


_KEYS = "unnest(%(keys)s::text[]) key"
#: The columns of an `InUse`.
USING = "limit_key, id, name, started_at, limit_keys_json"
#: Conditions that together match the jobs which count against their limits. Each is one range of
#: the index by limit key, and `ORDER BY` makes the planner choose that index.
IN_USE_STATES = [
    f"{state} ORDER BY stage, priority DESC"
    for state in (
        "state = 'pending' AND stage = 'ready'",
        "state = 'pending' AND stage = 'turn'",
        "state = 'running'",
        "state = 'published'",
    )
]
_IN_USE = (f"(SELECT {USING} FROM {JOB} WHERE limit_key = key AND {e})" for e in IN_USE_STATES)
JOBS_IN_USE = f"SELECT found.* FROM {_KEYS}, LATERAL ({' UNION ALL '.join(_IN_USE)}) found"
USERS = f"""SELECT found.* FROM {_KEYS}, LATERAL (
    SELECT id, limit_key, line FROM {LimitUser._meta.db_table} WHERE limit_key = key OFFSET 0
) found"""
MAKE_READY = f"""UPDATE {JOB} SET stage = {CLAIMABLE_STAGE}, {STAMP} WHERE ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM {JOB} WHERE id = job LIMIT 1) FROM unnest(%(ids)s::uuid[]) job
)) RETURNING 1"""
