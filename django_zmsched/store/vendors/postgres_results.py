"""PostgreSQL's statements that make jobs done."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.db import Error

from ... import compat
from ..records import Success
from . import postgres_prepared
from .base import set_done
from .postgres_sql import JOB, NOW, REQUEST_ADMISSION, array, fetch, idle_limit, sqlstate
from .postgres_stages import let_through

_SET_DONE = set_done(
    attempts="attempts + 1",
    now=NOW,
    result="success.result",
    progress="success.progress",
    dedupe_seconds="coalesce(success.seconds, 0)",
)
# The state is tested outside the lookup, where the planner cannot prefer an index on it.
_DONE = f"""done AS (UPDATE {JOB} job SET {_SET_DONE}
FROM ROWS FROM (
    unnest(%(ids)s::uuid[]), unnest(%(tokens)s::int[]), unnest(%(claim_ids)s::bigint[]),
    json_array_elements_text(%(results)s::json), json_array_elements_text(%(progresses)s::json),
    unnest(%(seconds)s::bigint[]), unnest(%(running)s::int[])
) WITH ORDINALITY AS success (id, token, claim_id, result, progress, seconds, running, place),
LATERAL (
    SELECT ctid, token, claim_id, state FROM {JOB} WHERE id = success.id
    LIMIT 1 FOR UPDATE SKIP LOCKED
) held
WHERE job.ctid = held.ctid AND held.state = 'running'
    AND held.token = success.token AND held.claim_id = success.claim_id
RETURNING success.place, success.running, job.limit_key)"""
_MISSED = """
SELECT place FROM generate_series(1, %(count)s) place WHERE place NOT IN (SELECT place FROM done)
"""
COMPLETE = f"WITH {_DONE} {_MISSED}"


def _complete_and_pass_on(*, ordered: bool) -> str:
    """Each job passes its room under its limit to the next in line.

    That needs no lock on the key, since no snapshot sees more room in use than before. Room that
    is not passed on, as when the limit has been lowered, is left to an admission under the lock.
    """
    in_use = " + ".join(
        f"(SELECT count(*) FROM (SELECT FROM {JOB} WHERE limit_key = freed.limit_key AND {state} "
        "ORDER BY stage, priority DESC) in_use)"
        for state in (
            "state = 'pending' AND stage = 'ready'",
            "state = 'running'",
            "state = 'published'",
        )
    )
    rooms = f"""
        SELECT limit_key, greatest(0, jobs + least(0, running - ({in_use}))) AS wanted
        FROM freed WHERE running > 0"""
    return f"""
WITH {_DONE}, freed AS (
    SELECT limit_key, count(*) AS jobs, min(running) AS running FROM done
    WHERE limit_key IS NOT NULL GROUP BY limit_key
), admitted AS ({let_through(rooms, ordered=ordered)}
), requested AS ({REQUEST_ADMISSION} FROM (
    SELECT limit_key FROM done WHERE limit_key IS NOT NULL
    EXCEPT ALL SELECT limit_key FROM admitted
) unused RETURNING 0 AS place)
(SELECT place FROM requested LIMIT 1) UNION ALL {_MISSED}"""


COMPLETE_LIMITED = {ordered: _complete_and_pass_on(ordered=ordered) for ordered in (False, True)}


def complete(
    connection: Any, successes: Sequence[Success], now: datetime | None, *, ordered: bool
) -> tuple[list[Success], bool]:
    """Returns those that it did not write, and whether it has requested an admission."""
    claims = [each.claim for each in successes]
    results = [each.result_json for each in successes]
    progresses = [each.progress_json for each in successes]
    seconds = [each.dedupe_seconds for each in successes]
    limited = any(each.limit_key for each in claims)
    limits = [each.limit for each in successes] if limited else []
    params = {
        "now": now,
        "count": len(successes),
        "ids": array([each.id for each in claims]),
        "tokens": array([each.token for each in claims]),
        "claim_ids": array([each.claim_id for each in claims]),
        # A short array is filled up with NULLs.
        "seconds": array(seconds if any(seconds) else []),
        "results": json.dumps(results if any(results) else []),
        "progresses": json.dumps(progresses if any(progresses) else []),
        "running": array([1 if ordered else each.running if each else 0 for each in limits]),
    }
    sql = COMPLETE_LIMITED[ordered] if limited else COMPLETE
    places = [place for (place,) in fetch(connection, sql, params, often=True)]
    return [successes[place - 1] for place in places if place], 0 in places


def can_mark(connection: Any) -> bool:
    """Whether `mark` may be used: it sends two statements, and one lasts until the commit."""
    binds_itself = not connection.settings_dict["OPTIONS"].get("server_side_binding")
    is_psycopg3 = hasattr(connection.Database, "adapters")
    alone = connection.autocommit and not connection.in_atomic_block
    return is_psycopg3 and binds_itself and (alone or compat.commits_on_exit(connection))


def mark(connection: Any, marker: str, params: Sequence[Any], lease: float, then: str = "") -> bool:
    """Send a fenced update as a prepared statement, and return whether it matched its job.

    `then` has further parts for the statement's WITH. The COMMIT is not sent along, since only an
    error could keep it from being reached, and the server logs a failed statement with its values.
    """
    sql = f"WITH marked AS ({marker} RETURNING id){then} SELECT {idle_limit(lease)} FROM marked"
    connection.validate_no_broken_transaction()
    try:
        call = f"SET LOCAL enable_seqscan = off; {postgres_prepared.call_of(connection, sql)}"
        with connection.wrap_database_errors:
            cursor = connection.connection.execute(call, params)
    except Error as error:
        if sqlstate(error) in postgres_prepared.SESSION_CHANGED:
            postgres_prepared.forbid(connection)
        raise
    cursor.nextset()
    return bool(cursor.rowcount)
